#include "src/train/disk_space.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "sluice/core/file.h"
#include "src/checkpoint/writer.h"
#include "src/plan/memory.h"

namespace sluice::train {
namespace {

int64_t bytes_of_checkpoint(const runtime::LoadedModel& model, int shards) {
  return checkpoint::checkpoint_bytes(model.layout(), shards) +
         (model.options.lora.enabled ? 0 : model.other_parts.bytes());
}

// `model` may be a link to another disk.
int64_t export_bytes_on_outputs_disk(const config::Config& config,
                                     const runtime::LoadedModel& model) {
  if (!config.exported.at_end ||
      file_system_of(config.output + "/model") != file_system_of(config.output))
    return 0;
  const bool is_whole = export_kind(model.source, config) != runtime::ExportKind::kAdapters;
  return export_bytes(config, model.source, model.layout()) +
         (is_whole ? model.other_parts.bytes() : 0);
}

int64_t count_kept(const config::Config& config) {
  return config.checkpoint.keep + (keeps_best(config) ? 1 : 0);
}

// The most that are on disk at once beyond those there now. One is pruned only when the next is
// whole.
int64_t count_new_checkpoints(const config::Config& config, int64_t steps_done,
                              int64_t total_steps) {
  const checkpoint::CheckpointConfig& saving = config.checkpoint;
  const int64_t last = std::min(total_steps, config.train.stop_after.value_or(total_steps));
  if (last <= steps_done) return 0;
  const auto multiples = [&](int64_t of) { return ((last - 1) / of) - (steps_done / of); };
  int64_t saves = saving.at_end || last < total_steps || config.train.max_time ? 1 : 0;
  if (saving.every) saves += multiples(std::max<int64_t>(1, saving.every->steps));
  if (keeps_best(config) && config.train.eval_every) saves += last - steps_done;
  int64_t lasting = 0;
  if (saving.keep_every && saving.every && saving.every->steps > 0) {
    lasting = multiples(std::lcm(*saving.keep_every, saving.every->steps));
  }
  const int64_t there = std::ssize(checkpoint::CheckpointDirectory(config.output).steps());
  return std::min(saves, std::max<int64_t>(count_kept(config) - there, 0) + 1 + lasting);
}

}  // namespace

bool keeps_best(const config::Config& config) {
  const bool is_exported = config.exported.which == config::ExportedStep::kBest;
  return is_exported ||
         (config.data.eval.given() && config.train.eval_every && config.checkpoint.at_end);
}

int64_t export_bytes(const config::Config& config, const runtime::ModelSource& source,
                     const plan::ModelLayout& model) {
  if (!config.exported.at_end) return 0;
  const int64_t element = size_of(config.exported.dtype.value_or(model.precision));
  const int64_t trained = model.count_trained_parameters();
  const runtime::ExportKind kind = export_kind(source, config);
  if (kind == runtime::ExportKind::kModel) return model.count_parameters() * element;
  if (kind == runtime::ExportKind::kAdapters) return trained * element;
  // The adapters are written first, and then merged from that file.
  return (trained * size_of(DType::kFp32)) + ((model.count_parameters() - trained) * element);
}

void require_disk_space(const Setup& setup, int64_t steps_done) {
  const config::Config& config = setup.config;
  const std::vector<std::string>& folders = config.memory.nvme_paths;
  const int64_t beside = std::ranges::count_if(folders, [&](const std::string& it) {
    return file_system_of(it) == file_system_of(config.output);
  });
  const int64_t swap = beside == 0
                           ? 0
                           : plan::predict_bytes(setup.layout(), setup.plan)[Tier::kNvme] *
                                 setup.machine.ranks_per_node / std::ssize(folders) * beside;
  const int64_t free = free_disk_bytes(config.output);
  const int64_t count = count_new_checkpoints(config, steps_done, setup.total_steps);
  const int64_t each = bytes_of_checkpoint(setup.model, setup.plan.mesh.shards);
  const int64_t exported = export_bytes_on_outputs_disk(config, setup.model);
  const int64_t room = free - exported - swap;
  if (room < 0 || count > room / each) {
    throw InputError("the disk of ", config.output, " has ", format_bytes(free),
                     " free, but the run needs ", count, " checkpoint(s) of ", format_bytes(each),
                     ", ", format_bytes(exported), " for the export and ", format_bytes(swap),
                     " for swapping. Name another output, lower checkpoint.keep, ",
                     "or set checkpoint.at_end or export.at_end to false");
  }
}

bool has_room_for_another_checkpoint(const config::Config& config,
                                     const runtime::LoadedModel& model, int shards) {
  // Unless it displaces an old one, it is still there when the next is written.
  const bool displaces =
      std::ssize(checkpoint::CheckpointDirectory(config.output).steps()) >= count_kept(config);
  return free_disk_bytes(config.output) >=
         ((displaces ? 1 : 2) * bytes_of_checkpoint(model, shards)) +
             export_bytes_on_outputs_disk(config, model);
}

}  // namespace sluice::train
