#include "src/runtime/export.h"

#include <optional>

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "core/progress.h"
#include "sluice/core/log.h"
#include "src/checkpoint/model_writer.h"
#include "src/models/transformers_model.h"
#include "src/runtime/first_rank.h"

namespace sluice::runtime {
namespace {

constexpr auto kSetAside = checkpoint::StagedFolder::IfOccupied::kSetAside;

// Where adapters wait to be merged into `folder`.
std::filesystem::path unmerged_beside(const std::filesystem::path& folder) {
  return folder.string() + ".sluice-adapters";
}

// The whole model, or under LoRA the adapters.
void export_trained(ModelRunner& runner, DType dtype, const std::filesystem::path& folder) {
  const LoadedModel& model = runner.model();
  World& world = runner.world();
  const checkpoint::TensorMap tensors = checkpoint::TensorMap::of_trained(model.layout());
  const checkpoint::Progress progress = [&] { runner.note("exporting the model"); };
  std::optional<checkpoint::ModelWriter> writer;
  on_first_rank(world, [&] {
    writer.emplace(tensors.specs(dtype), folder, kSetAside, model.other_parts, model.adapter());
  });

  int64_t bytes = 0;
  for (const formats::TensorSpec& tensor : tensors.specs(dtype)) bytes += tensor.bytes();
  log::Progress shown("Exporting", bytes);
  const auto write = [&](const plan::NamedTensor& tensor, int64_t first, Buffer part) {
    writer->write(tensor.name, first, part);
    shown.advance(part.elements * size_of(dtype));
  };
  for (const int unit : model.layout().trained_units()) {
    runner.runtime().store().shards().gather_master(
        unit, [&](std::span<const engine::Shards::Piece> pieces) {
          progress();
          world.together([&] {
            if (!writer) return;
            for (const auto& [first, values] : pieces)
              tensors.for_each_in(unit, first, values, write);
          });
        });
    on_first_rank(world, [&] { writer->sync(); });  // so that no one wait is long
  }
  on_first_rank(world,
                [&] { writer->publish(model.files(dtype, model.options.lora.enabled), progress); });
}

// Only transformers knows how its modules' tensors are named and cut in its files.
void export_through_transformers(ModelRunner& runner, DType dtype,
                                 const std::filesystem::path& folder) {
  const LoadedModel& model = runner.model();
  std::optional<checkpoint::StagedFolder> staged;
  std::unique_ptr<models::TransformersModel::Writer> writer;
  on_first_rank(runner.world(), [&] {
    staged.emplace(folder, kSetAside);
    runner.add_to_checkpoint(staged->path());
    writer = model.architecture.transformers->writer(staged->path(), dtype, staged->path());
    std::filesystem::remove(staged->path() / models::kBuffersFile);
  });
  log::Progress shown("Exporting", model.layout().count_parameters() * size_of(dtype));
  for (const int unit : model.layout().trained_units()) {
    const std::vector<at::Tensor> wholes = runner.runtime().gather(unit);
    shown.advance(model.layout().units[unit].elements * size_of(dtype));
    on_first_rank(runner.world(), [&] {
      models::NamedTensors tensors;
      for (int index = 0; index < std::ssize(wholes); ++index) {
        tensors[model.layout().at({unit, index}).tensors[0].name] = wholes[index];
      }
      writer->add(tensors);
    });
  }
  on_first_rank(runner.world(), [&] {
    writer->finish();
    write_files(staged->path(), model.files(dtype));
    staged->publish();
  });
}

// From the base's own files, which the engine may hold only rounded.
void export_merged(ModelRunner& runner, DType dtype, const std::filesystem::path& folder) {
  const LoadedModel& model = runner.model();
  const std::filesystem::path adapters = unmerged_beside(folder);
  const auto tidy_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    if (runner.world().rank() == 0) std::filesystem::remove_all(adapters, ignored);
  });
  export_trained(runner, DType::kFp32, adapters);
  on_first_rank(runner.world(), [&] {
    const checkpoint::Progress progress = [&] { runner.note("merging the adapters"); };
    log::info(describe_merge(model.source.name, model.layout().packing()));
    const log::LiveText live;
    live.show("Merging the adapters");
    const checkpoint::TensorMap base = checkpoint::TensorMap::of_base(model.layout());
    const checkpoint::InitialState merged = model.weights.quantized().merged_with(
        {base, checkpoint::SavedAdapter::in_folder(adapters, model.architecture.file_layout)});
    if (model.architecture.transformers) {
      return write_transformers_model(model.architecture, merged.masters(), std::nullopt, dtype,
                                      {folder, kSetAside}, model.files(dtype), progress);
    }
    const checkpoint::ModelWriter writer(base.specs(dtype), folder, kSetAside, model.other_parts);
    writer.write_all(merged.masters(), progress);
    writer.publish(model.files(dtype), progress);
  });
}

}  // namespace

void export_model(ModelRunner& runner, ExportKind kind, DType dtype,
                  const std::filesystem::path& folder) {
  if (kind == ExportKind::kModel && runner.model().architecture.transformers) {
    return export_through_transformers(runner, dtype, folder);
  }
  (kind == ExportKind::kMerged ? export_merged : export_trained)(runner, dtype, folder);
}

void write_transformers_model(const models::Architecture& model,
                              const checkpoint::TensorReader& read,
                              const std::optional<std::filesystem::path>& buffers, DType dtype,
                              const checkpoint::StagedFolder& folder, const FolderContent& files,
                              const checkpoint::Progress& progress) {
  const auto writer = model.transformers->writer(folder.path(), dtype, buffers);
  const plan::ModelLayout layout = models::layout_of(model, {.sequence_length = 1});
  for (const plan::UnitLayout& unit : layout.units) {
    if (progress) progress();
    models::NamedTensors tensors;
    for (const plan::NamedTensor& tensor : unit.tensors()) {
      tensors[tensor.name] = at::empty(tensor.shape, at::kFloat);
      read(tensor.name, 0, kernels::buffer_of(tensors[tensor.name]));
    }
    writer->add(tensors);
  }
  writer->finish();
  write_files(folder.path(), files);
  folder.publish();
}

void clear_export_leftovers(const std::filesystem::path& folder) {
  checkpoint::StagedFolder::clear_leftovers(folder);
  checkpoint::StagedFolder::clear_leftovers(unmerged_beside(folder));
  std::filesystem::remove_all(unmerged_beside(folder));
}

}  // namespace sluice::runtime
