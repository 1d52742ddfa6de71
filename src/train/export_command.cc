#include "src/train/export_command.h"

#include <memory>
#include <vector>

#include "core/fields.h"
#include "sluice/core/log.h"
#include "src/checkpoint/directory.h"
#include "src/checkpoint/model_writer.h"
#include "src/data/chat_template.h"
#include "src/data/tokenizer_files.h"
#include "src/model/model.h"
#include "src/train/fingerprint.h"
#include "src/train/model_source.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

struct ExportContent {
  std::vector<TensorSpec> tensors;
  TensorReader read;
};

ExportContent as_saved(const Checkpoint& checkpoint, DType dtype) {
  checkpoint.verify();
  ExportContent content{.read = [&checkpoint](const std::string& name, int64_t first, Buffer to) {
    checkpoint.read(name, StatePart::kMaster, first, to);
  }};
  for (const auto& [name, parameter] : checkpoint.manifest().parameters) {
    content.tensors.push_back({name, dtype, parameter.shape});
  }
  return content;
}

ExportContent merged_into_base(const Checkpoint& checkpoint, DType dtype,
                               const std::optional<std::string>& base) {
  const ModelSource source = ModelSource::locate({checkpoint.folder()}, HubFiles::kAll, base);
  const ModelLayout model =
      Model(read_architecture(source.config_json), {.sequence_length = 1}).layout;
  return {TensorMap::of_base(model).specs(dtype), source.open(model, /*seed=*/0).masters()};
}

ModelOrigin origin_of(const Checkpoint& checkpoint) {
  const fs::path config = checkpoint.folder() / "config.json";
  ModelOrigin origin = ModelOrigin::read(config, checkpoint.folder());
  const Json settings = checkpoint.manifest().run.value("fingerprint", Json::object());
  const Json length = settings.value("data.sequence_length", Json(0));
  if (length > read_architecture(config).max_positions) origin.longer_rows = length;
  // That release saved a template without its arguments, and left the base's beside it.
  const Json arguments = settings.value("data.template_args", Json::object());
  if (is_of_first_release(settings) &&
      (origin.tokenizer.contains(kChatTemplateFile) || !arguments.empty())) {
    save_chat_settings({.template_args = to_text(arguments)}, {.chats = 1}, checkpoint.folder(),
                       origin.config, origin.tokenizer, origin.generation);
  }
  return origin;
}

void require_room(const std::vector<TensorSpec>& tensors, const fs::path& folder) {
  int64_t bytes = 0;
  for (const TensorSpec& tensor : tensors) bytes += tensor.bytes();
  if (bytes <= free_disk_bytes(folder)) return;
  throw InputError("the export takes ", format_bytes(bytes), ", but the disk of ", folder, " has ",
                   format_bytes(free_disk_bytes(folder)), " free");
}

}  // namespace

void export_checkpoint(const fs::path& path, const fs::path& folder, const ExportOptions& options) {
  const Checkpoint checkpoint(require_checkpoint(path));
  if (!StagedFolder::is_vacant(folder)) {
    throw InputError(str(folder), " exists already. Name a new or empty folder");
  }
  if (checkpoint.manifest().parameters.empty()) {
    throw InputError(str(checkpoint.folder()), " has no parameters");
  }
  const Json precision = checkpoint.manifest().run.value("precision", Json());
  const DType dtype =
      options.dtype.value_or(codec::choice<DType>().read(precision).value_or(DType::kFp32));
  const std::optional<AdapterConfig> adapter = AdapterConfig::find(checkpoint.folder());
  const bool merge = adapter && (options.merge_lora ||
                                 (adapter->base_identity && !adapter->base_identity->peft_loads));
  if (options.base && !merge) {
    throw InputError("--base is only for merging a LoRA checkpoint, with --merge-lora");
  }
  const ModelOrigin origin = origin_of(checkpoint);
  const auto [tensors, read] =
      merge ? merged_into_base(checkpoint, dtype, options.base) : as_saved(checkpoint, dtype);
  require_room(tensors, folder);

  const ModelWriter writer(tensors, folder, StagedFolder::IfOccupied::kRefuse,
                           merge ? std::nullopt : adapter);
  writer.write_all(read);
  writer.publish(origin);
  log::info("Saved the ", adapter && !merge ? "adapters" : "model", " of ",
            checkpoint.folder().string(), merge ? ", with the adapters merged in," : "", " to ",
            folder.string());
}

}  // namespace sluice
