// From the engine's shards to a folder for transformers or PEFT, a few MiB at a time.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "src/checkpoint/staged_folder.h"
#include "src/runtime/model_runner.h"

namespace sluice::runtime {

enum class ExportKind : uint8_t { kModel, kAdapters, kMerged };
constexpr auto enum_names(ExportKind /*tag*/) { return std::array{"model", "adapters", "merged"}; }

// The first rank writes it. Collective.
void export_model(ModelRunner& runner, ExportKind kind, DType dtype,
                  const std::filesystem::path& folder);
// Writes a whole model that has transformers' layers, a unit at a time. `buffers` is as for
// TransformersModel::writer().
void write_transformers_model(const models::Architecture& model,
                              const checkpoint::TensorReader& read,
                              const std::optional<std::filesystem::path>& buffers, DType dtype,
                              const checkpoint::StagedFolder& folder, const FolderContent& files,
                              const checkpoint::Progress& progress = {});
// Removes what export_model() has left beside `folder`, if it was killed.
void clear_export_leftovers(const std::filesystem::path& folder);

}  // namespace sluice::runtime
