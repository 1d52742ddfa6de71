#include "src/train/evaluator.h"

#include <bit>
#include <cmath>

#include "src/runtime/first_rank.h"

namespace sluice::train {

Evaluator::Evaluator(const Setup& setup, runtime::ModelRunner& runner,
                     objectives::Algorithm& algorithm)
    : setup_(setup), runner_(runner), algorithm_(algorithm) {
  if (const data::Dataset* rows = setup.data.corpus.eval.get())
    data_checksum_ = checkpoint::Checksum::to_hex(runtime::data_checksum(*rows, runner.world()));
  if (!setup.config.samples.prompts.empty()) prepare_samples();
}

void Evaluator::prepare_samples() {
  const config::Config& config = setup_.config;
  const bool has_chats = setup_.data.corpus.encode_stats.chats > 0 ||
                         generate::has_chat_template(setup_.model, config.data);
  const data::Prompting prompting =
      generate::tokenize_for(runner_.world(), setup_.model, config.data, config.samples.prompts,
                             !config.samples.raw && has_chats);
  runner_.world().together([&] {
    generate::require_room_to_complete(prompting.prompts, setup_.layout().sequence_length,
                                       "data.sequence_length");
  });
  prompts_ = prompting.prompts;
  generator_.emplace(runner_, config.samples.sampling, prompting);
}

void Evaluator::resume(const MetricsLog* log) {
  const objectives::Measure measure = algorithm_.measure();
  for (const Json& event :
       runtime::on_first_rank(runner_.world(), [&] { return log->evaluations(); })) {
    if (event.value("data", Json()) != data_checksum_) continue;
    const Json value = event.value(measure.name, Json());
    best_.add(event["step"], value.is_number() ? measure.score_of(value) : NAN);
  }
}

bool Evaluator::is_due(int64_t step) const {
  const bool has_data = setup_.data.corpus.eval != nullptr;
  if (step == 0 || (!has_data && !generator_)) return has_data;
  const auto total = static_cast<double>(setup_.total_steps);
  const double every = setup_.config.train.eval_every.value_or(total);
  return step == setup_.total_steps ||
         step % std::llround(every < 1 ? std::ceil(every * total) : every) == 0;
}

bool Evaluator::evaluate(int64_t step, MetricsLog* log, const objectives::StopCheck& should_stop,
                         const std::function<void(const objectives::Metrics&)>& accept) {
  std::optional<objectives::Evaluation> result;
  if (setup_.data.corpus.eval) {
    result = algorithm_.evaluate(should_stop);
    if (!result) return false;
    accept(result->metrics);
  }
  std::vector<generate::Completion> completions;
  if (generator_) {
    completions =
        generator_->complete(prompts_, RandomKey(setup_.config.train.seed).with("samples"));
  }
  if (log != nullptr && result) log->evaluation(step, *result, data_checksum_);
  for (size_t i = 0; log != nullptr && i < completions.size(); ++i) {
    log->sample(step, setup_.config.samples.prompts[i],
                generator_->detokenizer().text(completions[i].tokens));
  }
  if (!result) return false;
  // The first rank's value decides, since it is the one that a resumed run will read.
  const double score = result->measure.score_of(result->measure.in(result->metrics));
  const uint64_t bits = runner_.world().all_gather(std::bit_cast<uint64_t>(score))[0];
  return best_.add(step, std::bit_cast<double>(bits));
}

bool Evaluator::lacks_baseline() const {
  const config::Config& config = setup_.config;
  return !best_.step() &&
         (config.train.patience || config.exported.which == config::ExportedStep::kBest);
}

bool Evaluator::is_out_of_patience() const {
  const std::optional<int64_t> patience = setup_.config.train.patience;
  return patience && best_.evaluations_since() >= *patience;
}

}  // namespace sluice::train
