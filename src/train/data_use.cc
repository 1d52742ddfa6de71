#include "src/train/data_use.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "core/host.h"
#include "sluice/core/log.h"
#include "sluice/core/numeric.h"
#include "src/train/reward.h"

namespace sluice {

CorpusContext corpus_context(const Config& config, const ModelSource& source,
                             const Architecture& architecture, int64_t sequence_length) {
  constexpr int64_t kRandomStepsPerEpoch = 100;  // `random` has no size of its own
  const TrainSettings& train = config.train;
  return {.tokenizer = source.tokenizer,
          .vocabulary = architecture.vocabulary,
          .sequence_length = sequence_length,
          .seed = static_cast<uint64_t>(train.seed),
          .random_train_rows = train.global_batch * train.steps.value_or(kRandomStepsPerEpoch),
          .random_eval_rows = train.global_batch,
          .use = config.objective.record_use(),
          .answer_tokens = config.objective.type == ObjectiveType::kGrpo
                               ? config.objective.sampling.max_new_tokens
                               : 0,
          .answer_problem = std::bind_front(answer_problem, config.objective.reward)};
}

int64_t steps_per_epoch(const Config& config, const Dataset& data) {
  return ceil_div(data.counts().rows, config.rows_per_batch()) *
         config.objective.updates_per_rollout;
}

int64_t count_steps(const Config& config, const Dataset& data) {
  const TrainSettings& train = config.train;
  const int64_t per_epoch = steps_per_epoch(config, data);
  const double steps = train.epochs.value_or(1) * static_cast<double>(per_epoch);
  constexpr double kRounding = 1e-12;  // a tenth of 30 steps is 3, not 4
  return train.steps.value_or(static_cast<int64_t>(std::ceil(steps * (1 - kRounding))));
}

void require_room_for_batch(const Config& config, const Dataset& data, int teams,
                            int ranks_per_node) {
  constexpr int64_t kBytesPerRow = 160;   // its three vectors
  constexpr int64_t kBytesPerToken = 28;  // with what a micro-batch makes of it
  const DatasetCounts counts = data.counts();
  const int64_t rows = ceil_div(std::min(config.train.global_batch, counts.rows), teams);
  const int64_t bytes = rows * (kBytesPerRow + (kBytesPerToken * (counts.tokens / counts.rows)));
  int64_t room = available_host_bytes() / ranks_per_node;
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    room = std::min(room, narrow<int64_t>(limit.rlim_cur));
  }
  if (bytes <= room) return;
  throw InputError("train.global_batch is ", format_count(config.train.global_batch), ", so a ",
                   "step's rows would take ", format_bytes(bytes), " on each rank, which has ",
                   format_bytes(room), ". Lower it: it counts rows, not tokens");
}

void announce_data(const Corpus& corpus, const Config& config, int64_t sequence_length) {
  constexpr std::array kRowNames{" rows of up to ", " pairs, each side of up to ",
                                 " prompts in rows of "};
  const TrainSettings& train = config.train;
  const auto type = static_cast<size_t>(config.objective.type);
  const DatasetCounts counts = corpus.train->counts();
  const int64_t dropped = corpus.dropped_records();
  log::info("Data: ", format_count(counts.records), " record(s)",
            dropped > 0 ? str(", without ", format_count(dropped), " dropped") : "", " -> ",
            format_count(counts.tokens), " tokens -> ", format_count(counts.rows),
            kRowNames.at(type), format_count(sequence_length), " -> ",
            format_count(steps_per_epoch(config, *corpus.train)), " steps an epoch at ",
            format_count(train.global_batch), " ",
            std::array{"rows", "pairs", "completions"}.at(type), " a step");
  if (corpus.eval) log::info("Evaluation: ", format_count(corpus.eval->counts().rows), " rows");
  if (corpus.holds_nothing_out) {
    log::warning("data.eval is data.train itself, so it says nothing of unseen data. To hold some ",
                 "out, give other files or a share such as 0.02");
  }

  constexpr int64_t kFewSteps = 10;
  if (const int64_t steps = count_steps(config, *corpus.train); steps < kFewSteps) {
    log::warning("the run has only ", steps, " step(s), so the model will learn little. ",
                 train.steps ? "Raise train.steps"
                             : "Lower train.global_batch, raise train.epochs, or give more data");
  }
}

}  // namespace sluice
