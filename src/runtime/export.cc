#include "src/runtime/export.h"

#include <optional>

#include <c10/util/ScopeExit.h>

#include "sluice/core/log.h"
#include "src/checkpoint/model_writer.h"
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

  const auto write = [&](const plan::NamedTensor& tensor, int64_t first, Buffer part) {
    writer->write(tensor.name, first, part);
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
    const checkpoint::TensorMap base = checkpoint::TensorMap::of_base(model.layout());
    const checkpoint::InitialState merged = model.weights.quantized().merged_with(
        checkpoint::Adapter::from_folder(base, adapters, model.architecture.file_layout));
    const checkpoint::ModelWriter writer(base.specs(dtype), folder, kSetAside, model.other_parts);
    writer.write_all(merged.masters(), progress);
    writer.publish(model.files(dtype), progress);
  });
}

}  // namespace

void export_model(ModelRunner& runner, ExportKind kind, DType dtype,
                  const std::filesystem::path& folder) {
  (kind == ExportKind::kMerged ? export_merged : export_trained)(runner, dtype, folder);
}

void clear_export_leftovers(const std::filesystem::path& folder) {
  checkpoint::StagedFolder::clear_leftovers(folder);
  checkpoint::StagedFolder::clear_leftovers(unmerged_beside(folder));
  std::filesystem::remove_all(unmerged_beside(folder));
}

}  // namespace sluice::runtime
