#include "src/train/resume.h"

#include "core/fields.h"
#include "src/checkpoint/directory.h"
#include "src/train/output_folder.h"

namespace sluice {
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
  all.add("updates", updates, codec::integer(0), "");
  all.add("skips_in_a_row", skips_in_a_row, codec::integer(0), "");
  all.add("last_loss_is_finite", last_loss_is_finite, codec::boolean(), "");
  all.add("save_seconds", save_seconds, codec::or_null(codec::number()), "");
  all.add("epoch", epoch, codec::integer(0), "");
  all.add("row", row, codec::integer(0), "");
  all.add("repeat", repeat, codec::integer(0), "");
  all.add("has_reference", has_reference, codec::boolean(), "");
  all.add("precision", precision, codec::choice<DType>(), "");
  all.add("micro_batch", micro_batch, codec::integer(1), "");
  all.add("sweep", sweep, codec::integer(1, 4096), "");
  all.add("hardware", hardware, any_object(), "");
  all.add("scaler", scaler, any_object(), "");
  all.add("fingerprint", fingerprint, any_object(), "");
  return all;
}

RunRecord RunRecord::of(const Checkpoint& checkpoint) {
  RunRecord record;
  record.fields().read(checkpoint.manifest().run, str(checkpoint.folder() / Manifest::kFileName));
  return record;
}

Json RunRecord::to_json() const { return RunRecord(*this).fields().to_json(); }

Json hardware_of(const Preparation& ready) {
  const Json memory = ready.config.to_json()["memory"];
  Json hardware{{"device", name_of(ready.device->kind())},
                {"ranks", ready.world.size()},
                {"global_batch", ready.config.train.global_batch},
                {"device_budget", memory["device_budget"]},
                {"host_budget", memory["host_budget"]}};
  if (ready.layout().sequence_parallel > 1)
    hardware["sequence_parallel"] = ready.layout().sequence_parallel;
  return hardware;
}

bool is_in_output(const fs::path& folder, const Config& config) {
  return is_same_place(folder / "..", CheckpointDirectory(config.output).path(0).parent_path());
}

std::vector<fs::path> list_resume_points(const Config& config) {
  std::vector<fs::path> own = CheckpointDirectory(config.output).paths();
  const std::optional<std::string>& from = config.checkpoint.resume.from;
  if (!from) return own;
  const std::optional<std::string> obeyed = OutputFolder::last_setting(config, "checkpoint.resume");
  if (!own.empty() && obeyed && is_same_place(*obeyed, *from)) return own;
  std::vector<fs::path> named = find_checkpoints(*from);
  if (named.empty()) {
    throw InputError("checkpoint.resume is \"", *from, "\", which has no checkpoint");
  }
  return named;
}

void refuse_to_go_back(const Config& config) {
  const std::vector<fs::path> own = CheckpointDirectory(config.output).paths();
  throw InputError("checkpoint.resume is \"", config.checkpoint.resume.from.value_or(""),
                   "\", but the run in ", fs::path(config.output), " has ",
                   own.empty() ? "finished" : "got to " + own[0].filename().string(),
                   ". To start from the former, name a new output. To go on with the latter, ",
                   "remove the key");
}

}  // namespace sluice
