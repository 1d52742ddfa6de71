#include "src/train/prepare_command.h"

#include <nlohmann/json.hpp>

#include "sluice/core/log.h"
#include "src/data/preview.h"
#include "src/data/python.h"
#include "src/train/data_use.h"

namespace sluice {
namespace {

Json counts_as_json(const Corpus& corpus, const Config& config) {
  const DatasetCounts counts = corpus.train->counts();
  return {{"records", counts.records},
          {"dropped_records", corpus.dropped_records()},
          {"tokens", counts.tokens},
          {"rows", counts.rows},
          {"eval_rows", corpus.eval ? corpus.eval->counts().rows : 0},
          {"steps", count_steps(config, *corpus.train)}};
}

void describe_answers(const RewardConfig& reward, std::vector<std::string>& answers) {
  std::optional<PythonCommand> values;
  if (reward.kind == RewardConfig::Kind::kNumber && !answers.empty()) {
    values.emplace("final-values", answers);
  }
  for (std::string& answer : answers) {
    answer =
        str("answer   ", to_text(answer), values ? ", whose value is " + values->receive() : "");
  }
}

}  // namespace

void run_prepare(const Config& config, const PrepareOptions& options, std::ostream& out) {
  if (options.as_json) log::set_level(log::Level::kWarning);  // progress shares standard output
  const ModelSource source = ModelSource::locate(config.model, HubFiles::kAll);
  const Architecture architecture = architecture_of(source, config);
  CorpusContext context =
      corpus_context(config, source, architecture, sequence_length_of(architecture, config));

  const std::string ticket = prepare_corpus(config.data, context);
  if (!config.data.sequence_length) {
    context.sequence_length =
        automatic_sequence_length(needed_row_length(context, ticket), architecture.max_positions);
  }
  review_corpus(config.data, context, ticket);
  const Corpus corpus = open_corpus(config.data, context, ticket);
  announce_data(corpus, config, context.sequence_length);
  if (options.show == 0) {
    if (options.as_json) out << to_text(counts_as_json(corpus, config), 2) << '\n';
    return;
  }
  const std::vector<TokenRecord> shown = first_segments(config.data, context, ticket, options.show);
  std::vector<std::string> answers = first_answers(config.data, context, ticket, options.show);
  if (!options.as_json) {
    describe_answers(config.objective.reward, answers);
    out << describe_segments(shown, answers, context);
    return;
  }
  for (size_t i = 0; i < shown.size(); ++i) {
    Json line{{"input_ids", shown[i].ids}, {"labels", shown[i].labels}};
    if (!answers.empty()) line["answer"] = answers[i];
    out << to_text(line) << '\n';
  }
}

}  // namespace sluice
