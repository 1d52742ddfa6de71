#include "src/train/saving.h"

#include <optional>

#include <c10/util/ScopeExit.h>

#include "src/engine/state_out.h"
#include "src/train/method.h"
#include "src/train/worker.h"

namespace sluice {
namespace {

constexpr auto kSetAside = StagedFolder::IfOccupied::kSetAside;

// Where adapters wait to be merged into `folder`.
std::filesystem::path unmerged_beside(const std::filesystem::path& folder) {
  return folder.string() + ".sluice-adapters";
}

// The whole model, or under LoRA the adapters.
void export_trained(Worker& worker, DType dtype, const std::filesystem::path& folder) {
  const Preparation& ready = worker.ready;
  const TensorMap tensors = TensorMap::of_trained(ready.layout());
  std::optional<ModelWriter> writer;
  worker.on_first_rank(
      [&] { writer.emplace(tensors.specs(dtype), folder, kSetAside, ready.adapter); });
  const auto write = [&](const NamedTensor& tensor, int64_t first, Buffer part) {
    writer->write(tensor.name, first, part);
  };
  for (const int unit : ready.layout().trained_units()) {
    gather_master(worker.engine(), unit, [&](std::span<const UnitPiece> pieces) {
      worker.note("exporting the model");
      worker.on_first_rank([&] {
        for (const auto& [first, values] : pieces) tensors.for_each_in(unit, first, values, write);
      });
    });
    worker.on_first_rank([&] { writer->sync(); });  // so that no one wait is long
  }
  worker.on_first_rank([&] { writer->publish(ready.origin); });
}

// From the base's own files, which the engine may hold only rounded.
void export_merged(Worker& worker, DType dtype, const std::filesystem::path& folder) {
  const Preparation& ready = worker.ready;
  const std::filesystem::path adapters = unmerged_beside(folder);
  const auto tidy_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    if (ready.world.rank() == 0) std::filesystem::remove_all(adapters, ignored);
  });
  export_trained(worker, DType::kFp32, adapters);
  worker.on_first_rank([&] {
    const TensorMap base = TensorMap::of_base(ready.layout());
    const InitialState merged = ready.weights->merged_with(Adapter::from_folder(base, adapters));
    const ModelWriter writer(base.specs(dtype), folder, kSetAside);
    writer.write_all(merged.masters(), [&] { worker.note("merging the adapters"); });
    writer.publish(ready.origin);
  });
}

}  // namespace

void save_checkpoint(Worker& worker, const Algorithm& method, int64_t step,
                     const std::function<Json()>& run) {
  const Preparation& ready = worker.ready;
  const auto add_files = [&](const std::filesystem::path& folder) {
    ready.origin.copy_to(folder, ready.layout().precision);
    if (ready.adapter) ready.adapter->write_to(folder);
    method.save_to(folder);
  };
  write_checkpoint(worker.engine(), CheckpointDirectory(ready.config.output),
                   {step, run, add_files}, [&] { worker.note("saving a checkpoint"); });
}

void export_model(Worker& worker, DType dtype, const std::filesystem::path& folder) {
  const bool merged = export_kind(worker.ready.source, worker.ready.config) == ExportKind::kMerged;
  (merged ? export_merged : export_trained)(worker, dtype, folder);
}

void clear_export_leftovers(const std::filesystem::path& folder) {
  StagedFolder::clear_leftovers(folder);
  StagedFolder::clear_leftovers(unmerged_beside(folder));
  std::filesystem::remove_all(unmerged_beside(folder));
}

}  // namespace sluice
