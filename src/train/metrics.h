// A run's progress: each event goes to metrics.jsonl, to TensorBoard and to the terminal.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "core/progress.h"
#include "sluice/core/file.h"
#include "src/engine/timeline.h"
#include "src/objectives/algorithm.h"
#include "src/train/completion_log.h"
#include "src/train/report/tensorboard.h"

namespace sluice::train {

struct StepMetrics {
  int64_t step = 0;
  double epoch = 0;
  objectives::Metrics objective;
  double grad_norm = 0;
  double lr = 0;
  double loss_scale = 1;
  bool skipped = false;
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  std::vector<std::pair<std::string, int64_t>> source_tokens;  // if there are several
  double seconds = 0;
  double mfu = 0;
  int64_t collective_bytes = 0;
  engine::Stalls stalls{};
};

// Only the first rank has one.
class MetricsLog {
 public:
  // Keeps what the file, and the tensorboard folder beside it, say of the first `steps_done` steps,
  // and drops the rest.
  MetricsLog(const std::filesystem::path& path, int64_t steps_done, int64_t total_steps);

  // Whether what it has kept ends with the last of those steps, or a run begins, with no
  // evaluation.
  bool ends_unevaluated() const { return ends_unevaluated_; }
  // The learning rate of the last step that it has kept.
  std::optional<double> last_lr() const { return last_lr_; }
  // The evaluations that it has kept.
  const std::vector<Json>& evaluations() const { return evaluations_; }

  void step(const StepMetrics& metrics);
  void completions(int64_t step, const std::vector<Json>& some) { completions_.add(step, some); }
  // `data` is a checksum of the rows, since a resumed run may evaluate on others.
  void evaluation(int64_t step, const objectives::Evaluation& result, const std::string& data);
  void sample(int64_t step, const std::string& prompt, const std::string& completion);
  // On a terminal, leaves the last step's line standing.
  void end_steps();
  void sync() const {
    file_.sync();
    tensorboard_.sync();
  }

 private:
  void append(const Json& event);

  File file_;
  int64_t bytes_ = 0;
  bool ends_unevaluated_;
  std::optional<double> last_lr_;
  std::vector<Json> evaluations_;
  TensorBoardLog tensorboard_;
  CompletionLog completions_;
  int64_t total_steps_;
  int64_t steps_seen_ = 0;
  double typical_seconds_ = 0;
  log::LiveText live_;
  std::string live_line_;
};

}  // namespace sluice::train
