#include "src/checkpoint/inspect.h"

#include "src/checkpoint/adapter_config.h"
#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/directory.h"

namespace sluice::checkpoint {

std::string inspect_checkpoint(const std::filesystem::path& path, bool verify) {
  const Checkpoint checkpoint(require_checkpoint(path));
  if (verify) checkpoint.verify();
  const Manifest& manifest = checkpoint.manifest();
  int64_t bytes = 0;
  for (const Manifest::File& file : manifest.files) bytes += file.bytes;
  int64_t parameters = 0;
  for (const auto& [name, parameter] : manifest.parameters) {
    for (const Manifest::Range& range : parameter.ranges) parameters += range.count;
  }

  std::string text =
      str("Checkpoint: ", checkpoint.folder().string(), "\nFormat: version ", Manifest::kVersion,
          "\nStep: ", manifest.step, "\nParameters: ", format_count(parameters), " in ",
          manifest.parameters.size(), " tensors\nFiles: ", manifest.files.size(), ", ",
          format_bytes(bytes), ", ",
          verify ? "checksums verified" : "sizes checked (--verify reads them)");
  if (const std::optional<AdapterConfig> adapter = AdapterConfig::find(checkpoint.folder())) {
    text += str("\nLoRA adapters of rank ", adapter->lora.rank, " for ", adapter->base);
  }
  for (const auto& [key, value] : manifest.run.items()) {
    if (value.is_object() && value.empty()) continue;
    text += str("\n", key, ":", value.is_object() ? "" : " " + to_text(value));
    if (!value.is_object()) continue;
    for (const auto& [name, item] : value.items()) text += str("\n  ", name, ": ", to_text(item));
  }
  return text;
}

}  // namespace sluice::checkpoint
