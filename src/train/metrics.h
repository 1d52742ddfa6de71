// A run's progress: each event goes to metrics.jsonl, to TensorBoard and to the terminal.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sluice/core/file.h"
#include "src/engine/timeline.h"
#include "src/train/report/tensorboard.h"

namespace sluice {

// What an objective says of a step or an evaluation. The first is the loss.
using Metrics = std::vector<std::pair<std::string, double>>;

// "loss 0.6931, margin 0.0000", with the perplexity if the loss is all there is.
std::string describe_figures(const Metrics& figures, int decimals);

struct StepMetrics {
  int64_t step = 0;
  Metrics figures;
  double grad_norm = 0;
  double lr = 0;
  double loss_scale = 1;
  bool skipped = false;
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  double seconds = 0;
  double mfu = 0;
  int64_t collective_bytes = 0;
  Stalls stalls{};
};

// Only the first rank has one.
class MetricsLog {
 public:
  // Keeps what the file, and the tensorboard folder beside it, say of the first `steps_done` steps,
  // and drops the rest.
  MetricsLog(const std::filesystem::path& path, int64_t steps_done, int64_t total_steps);

  // Whether what it has kept ends with the last of those steps, and with no evaluation of it.
  bool ends_unevaluated() const { return ends_unevaluated_; }
  // The learning rate of the last step that it has kept.
  std::optional<double> last_lr() const { return last_lr_; }

  void step(const StepMetrics& metrics);
  void evaluation(int64_t step, const Metrics& figures);
  void sample(int64_t step, const std::string& prompt, const std::string& completion);
  void sync() const {
    file_.sync();
    tensorboard_.sync();
  }

 private:
  void append(const Json& event);

  File file_;
  int64_t bytes_ = 0;
  bool ends_unevaluated_ = false;
  std::optional<double> last_lr_;
  TensorBoardLog tensorboard_;
  int64_t total_steps_;
  int64_t steps_seen_ = 0;
  double typical_seconds_ = 0;
};

}  // namespace sluice
