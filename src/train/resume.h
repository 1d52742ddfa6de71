// Where a run goes on from, and what a checkpoint says of the run beside its tensors.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "src/config/config.h"
#include "src/data/sampler.h"
#include "src/runtime/checkpointer.h"

namespace sluice::train {

// The trainer's part of a manifest's "run". Dropout and the data's order follow from the seed and
// these counts, so there is no generator to save.
struct RunRecord {
  // An InputError if the checkpoint's is not valid.
  static RunRecord of(const checkpoint::Checkpoint& checkpoint);
  Json to_json() const;
  // How many steps' worth of the data it has been through, at this run's size of batch.
  int64_t position(const config::Config& config, const data::Sampler& sampler) const;

  int64_t skips_in_a_row = 0;
  bool last_loss_is_finite = true;
  std::optional<double> save_seconds;  // that this checkpoint took
  int64_t epoch = 0;
  int64_t row = 0;     // rows of this epoch that have been used
  int64_t repeat = 0;  // steps that have been taken on the next batch
  bool has_reference = false;
  DType precision = DType::kFp32;
  std::optional<int64_t> micro_batch;  // these three: as in PlanRequest
  std::optional<int64_t> micro_tokens;
  int64_t sweep = 1;
  std::optional<int64_t> shard_ranks;  // all, if it does not say
  Json hardware;                       // as from hardware_of()
  Json fingerprint;

 private:
  Fields fields();
};

// What the automatic batch split follows from, as far as the user decides it.
Json hardware_of(const config::Config& config, DeviceKind device, int ranks);

// Whether the checkpoint in `folder` is one of the output's own.
bool is_in_output(const std::filesystem::path& folder, const config::Config& config);

// The checkpoints to try in turn: checkpoint.resume's, or the output's own if that is not set or
// has been obeyed by the output's last job.
std::vector<std::filesystem::path> list_resume_points(const config::Config& config);

// The refusal of a checkpoint.resume that would take a run back, or put another in its place.
[[noreturn]] void refuse_to_go_back(const config::Config& config);

}  // namespace sluice::train
