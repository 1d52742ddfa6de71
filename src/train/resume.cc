#include "src/train/resume.h"

#include "core/fields.h"
#include "src/checkpoint/directory.h"
#include "src/plan/mesh.h"
#include "src/train/output_folder.h"

namespace sluice::train {
namespace {

namespace fs = std::filesystem;

Codec<Json> any_object() {
  return {"an object",
          [](const Json& json) { return json.is_object() ? std::optional(json) : std::nullopt; },
          [](const Json& json) { return json; }};
}

}  // namespace

Fields RunRecord::fields() {
  Fields all;
  all.add("skips_in_a_row", skips_in_a_row, codec::integer(0), "");
  all.add("last_loss_is_finite", last_loss_is_finite, codec::boolean(), "");
  all.add("save_seconds", save_seconds, codec::or_null(codec::number()), "");
  all.add("epoch", epoch, codec::integer(0), "");
  all.add("row", row, codec::integer(0), "");
  all.add("repeat", repeat, codec::integer(0), "");
  all.add("has_reference", has_reference, codec::boolean(), "");
  all.add("precision", precision, codec::choice<DType>(), "");
  all.add("micro_batch", micro_batch, codec::or_null(codec::integer(1)), "");
  all.add("micro_tokens", micro_tokens, codec::or_null(codec::integer(1)), "");
  all.add("sweep", sweep, codec::integer(1, plan::kMaxSweep), "");
  all.add("shard_ranks", shard_ranks, codec::or_null(codec::integer(1, plan::kMaxRanks)), "");
  all.add("hardware", hardware, any_object(), "");
  all.add("fingerprint", fingerprint, any_object(), "");
  return all;
}

RunRecord RunRecord::of(const checkpoint::Checkpoint& checkpoint) {
  RunRecord record;
  record.fields().read(runtime::Checkpointer::record_of(checkpoint),
                       str(checkpoint.folder() / checkpoint::Manifest::kFileName));
  return record;
}

Json RunRecord::to_json() const { return RunRecord(*this).fields().to_json(); }

int64_t RunRecord::position(const config::Config& config, const data::Sampler& sampler) const {
  const int64_t batches =
      (epoch * sampler.steps_per_epoch()) + ceil_div(row, config.rows_per_batch());
  const int64_t repeats = config.objective.updates_per_rollout;
  return (batches * repeats) + std::min(repeat, repeats);
}

Json hardware_of(const config::Config& config, DeviceKind device, int ranks) {
  const Json memory = config.to_json()["memory"];
  Json hardware{{"device", name_of(device)},
                {"ranks", ranks},
                {"global_batch", config.train.global_batch},
                {"device_budget", memory["device_budget"]},
                {"host_budget", memory["host_budget"]}};
  if (config.train.sequence_parallel > 1)
    hardware["sequence_parallel"] = config.train.sequence_parallel;
  if (config.train.expert_parallel > 1) hardware["expert_parallel"] = config.train.expert_parallel;
  return hardware;
}

bool is_in_output(const fs::path& folder, const config::Config& config) {
  return checkpoint::is_same_place(
      folder / "..", checkpoint::CheckpointDirectory(config.output).path(0).parent_path());
}

std::vector<fs::path> list_resume_points(const config::Config& config) {
  std::vector<fs::path> own = checkpoint::CheckpointDirectory(config.output).paths();
  const std::optional<std::string>& from = config.checkpoint.resume.from;
  if (!from) return own;
  const std::optional<std::string> obeyed = OutputFolder::last_setting(config, "checkpoint.resume");
  if (!own.empty() && obeyed && checkpoint::is_same_place(*obeyed, *from)) return own;
  std::vector<fs::path> named = checkpoint::find_checkpoints(*from);
  if (named.empty()) {
    throw InputError("checkpoint.resume is \"", *from, "\", which has no checkpoint");
  }
  return named;
}

void refuse_to_go_back(const config::Config& config) {
  const std::vector<fs::path> own = checkpoint::CheckpointDirectory(config.output).paths();
  throw InputError("checkpoint.resume is \"", config.checkpoint.resume.from.value_or(""),
                   "\", but the run in ", fs::path(config.output), " has ",
                   own.empty() ? "finished" : "got to " + own[0].filename().string(),
                   ". To start from the former, name a new output. To go on with the latter, ",
                   "remove the key");
}

}  // namespace sluice::train
