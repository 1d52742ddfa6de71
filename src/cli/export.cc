// `sluice export`, which needs no device, no launcher, and only a few MiB of memory.
#include "src/runtime/export.h"

#include <memory>
#include <vector>

#include "core/fields.h"
#include "src/checkpoint/model_writer.h"
#include "src/cli/command.h"
#include "src/data/chat_template.h"
#include "src/data/tokenizer_files.h"
#include "src/models/transformers_model.h"
#include "src/runtime/first_rank.h"
#include "src/train/fingerprint.h"

namespace sluice::cli {
namespace {

struct ExportOptions {
  std::string checkpoint;
  std::string folder;
  std::string dtype;
  bool merge_lora = false;
  std::optional<std::string> base;
};

namespace fs = std::filesystem;

struct ExportContent {
  std::vector<formats::TensorSpec> tensors;
  checkpoint::TensorReader read;
  checkpoint::OtherParts other_parts;
};

ExportContent as_saved(const checkpoint::Checkpoint& checkpoint, DType dtype,
                       const models::Architecture& architecture) {
  checkpoint.verify();
  ExportContent content{.read = [&checkpoint](const std::string& name, int64_t first, Buffer to) {
    checkpoint.read(name, optim::StatePart::kMaster, first, to);
  }};
  content.other_parts = {architecture.file_layout, checkpoint.folder()};
  const auto known =
      checkpoint::TensorMap::of_base(models::layout_of(architecture, {.sequence_length = 1}));
  for (const auto& [name, parameter] : checkpoint.manifest().parameters) {
    const bool is_buffer = known.find(name) != nullptr && known.find(name)->is_buffer;
    content.tensors.push_back({name, is_buffer ? DType::kFp32 : dtype, parameter.shape});
  }
  return content;
}

ExportContent merged_into_base(const checkpoint::Checkpoint& checkpoint, DType dtype,
                               const checkpoint::AdapterConfig& adapter,
                               const std::optional<std::string>& base) {
  const runtime::ModelSource source = runtime::ModelSource::locate(
      {.path = checkpoint.folder(), .base = base}, data::HubFiles::kAll);
  const models::Architecture architecture = source.architecture();
  const std::optional<formats::Packing> rounded = adapter.base_quantized_to;
  log::info(runtime::describe_merge(base.value_or(adapter.base),
                                    rounded ? rounded : architecture.packing));
  const plan::ModelLayout layout = models::layout_of(architecture, {.sequence_length = 1});
  return {checkpoint::TensorMap::of_base(layout).specs(dtype),
          source.open(layout, architecture, /*seed=*/0).masters(),
          {architecture.file_layout, source.weights}};
}

runtime::ModelOrigin origin_of(const runtime::ModelSource& saved, const Json& settings) {
  runtime::ModelOrigin origin = runtime::ModelOrigin::of(saved);
  // That release saved a template without its arguments, and left the base's beside it.
  const Json arguments = settings.value("data.template_args", Json::object());
  if (train::is_of_first_release(settings) &&
      (origin.tokenizer.contains(data::kChatTemplateFile) || !arguments.empty())) {
    data::save_chat_settings({.template_args = to_text(arguments)}, {.chats = 1}, saved.tokenizer,
                             origin.config, origin.tokenizer, origin.settings);
  }
  return origin;
}

void require_room(const std::vector<formats::TensorSpec>& tensors, int64_t more_bytes,
                  const fs::path& folder) {
  int64_t bytes = more_bytes;
  for (const formats::TensorSpec& tensor : tensors) bytes += tensor.bytes();
  if (bytes <= free_disk_bytes(folder)) return;
  throw InputError("the export takes ", format_bytes(bytes), ", but the disk of ", folder, " has ",
                   format_bytes(free_disk_bytes(folder)), " free");
}

void export_checkpoint(const ExportOptions& options) {
  const checkpoint::Checkpoint checkpoint(checkpoint::require_checkpoint(options.checkpoint));
  const fs::path folder = options.folder;
  if (!checkpoint::StagedFolder::is_vacant(folder)) {
    throw InputError(str(folder), " exists already. Name a new or empty folder");
  }
  if (checkpoint.manifest().parameters.empty()) {
    throw InputError(str(checkpoint.folder()), " has no parameters");
  }
  const Json precision = checkpoint.manifest().run.value("precision", Json());
  const DType dtype = codec::choice<DType>()
                          .read(options.dtype)
                          .value_or(codec::choice<DType>().read(precision).value_or(DType::kFp32));
  std::optional<checkpoint::AdapterConfig> adapter =
      checkpoint::AdapterConfig::find(checkpoint.folder());
  const bool merge = adapter && (options.merge_lora ||
                                 (adapter->base_identity && !adapter->base_identity->peft_loads));
  if (options.base && !merge) {
    throw InputError("--base is only for merging a LoRA checkpoint, with --merge-lora");
  }
  const Json settings = checkpoint.manifest().run.value("fingerprint", Json::object());
  runtime::ModelSource saved = runtime::ModelSource::of_config(checkpoint.folder() / "config.json");
  saved.tokenizer = checkpoint.folder();
  const runtime::ModelOrigin origin = origin_of(saved, settings);
  const models::Architecture architecture = saved.described();
  if (adapter) {
    adapter->excluded = architecture.transformers ? architecture.transformers->facts().towers
                                                  : architecture.file_layout.other_parts;
  }
  const auto [tensors, read, other_parts] =
      merge ? merged_into_base(checkpoint, dtype, *adapter, options.base)
            : as_saved(checkpoint, dtype, architecture);
  require_room(tensors, other_parts.bytes(), folder);

  constexpr auto kRefuse = checkpoint::StagedFolder::IfOccupied::kRefuse;
  const bool is_whole = !adapter || merge;
  const FolderContent files =
      origin.files(architecture, settings.value("data.sequence_length", int64_t{0}),
                   is_whole ? std::optional(dtype) : std::nullopt);
  if (is_whole && architecture.transformers) {
    runtime::write_transformers_model(architecture, read, checkpoint.folder(), dtype,
                                      {folder, kRefuse}, files);
  } else {
    const checkpoint::ModelWriter writer(tensors, folder, kRefuse, other_parts,
                                         merge ? std::nullopt : adapter);
    writer.write_all(read);
    writer.publish(files);
  }
  log::info("Saved the ", adapter && !merge ? "adapters" : "model", " of ",
            checkpoint.folder().string(), merge ? ", with the adapters merged in," : "", " to ",
            folder.string());
}

}  // namespace

void add_export(CLI::App& app, int& status) {
  const auto options = std::make_shared<ExportOptions>();
  CLI::App* command =
      app.add_subcommand("export", "Write a checkpoint's weights as a Hugging Face folder");
  command->add_option("CHECKPOINT", options->checkpoint, kCheckpointHelp)->required();
  command->add_option("FOLDER", options->folder, "A new or empty folder")->required();
  command->add_option("--dtype", options->dtype, "By default, the precision of the training")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  command->add_flag("--merge-lora", options->merge_lora, "Merge LoRA adapters into their base");
  command->add_option("--base", options->base, "That base, if it has moved since the training");
  command->callback([options, &status] {
    start_python_if_needed([&] {
      const fs::path folder = checkpoint::require_checkpoint(options->checkpoint);
      return runtime::ModelSource::of_config(folder / "config.json").implementation;
    });
    World world;  // it is done once, even if a launcher has started several ranks
    try {
      runtime::on_first_rank(world, [&] { export_checkpoint(*options); });
    } catch (const std::exception& error) {
      if (world.rank() == 0) log::error(error.what());
      status = status_of(error);
    }
  });
}

}  // namespace sluice::cli
