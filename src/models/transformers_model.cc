#include "src/models/transformers_model.h"

#include <algorithm>
#include <utility>

#include <ATen/Parallel.h>

#include "core/recent.h"
#include "src/plan/lanes.h"

namespace sluice::models {

plan::ModelLayout layout_of_blocks(const Json& blocks, const plan::UnitFormat& trained) {
  plan::ModelLayout layout{.precision = trained.weights, .sequence_length = 1, .has_hooks = true};
  for (const Json& block : blocks) {
    plan::BlockLayout& added = layout.blocks.emplace_back(block["name"]);
    added.forward.flops = block.value("flops", 0.0);
    added.forward.frozen_flops = block.value("frozen_flops", 0.0);
    for (const Json& unit : block["units"]) {
      const plan::UnitFormat frozen{trained.weights, std::nullopt};
      added.units.push_back(layout.add_unit(unit["name"], unit["trained"] ? trained : frozen));
      for (const Json& tensor : unit["tensors"]) {
        layout.add_parameter(added.units.back(),
                             {{.name = tensor["name"],
                               .shape = tensor["shape"],
                               .initializer = {.deviation = tensor.value("deviation", 0.0F)},
                               .transposed = tensor.value("transposed", false),
                               .is_bias = tensor["is_bias"],
                               .is_held = tensor.value("is_held", false)}});
      }
    }
  }
  return layout;
}

// Lanes take a unit's pieces in order, so at any time they are within one stretch of it. That has a
// tensor at each end, and may have many small ones in between.
checkpoint::TensorReader piecewise(std::function<at::Tensor(const std::string& name)> whole) {
  constexpr size_t kPlaces = 4;
  const int64_t stretch =
      plan::kLaneBytes * std::min(at::get_num_threads(), plan::kMaxTransferLanes);
  const auto share = [stretch](const at::Tensor& it) {
    return std::min(1.0, static_cast<double>(it.numel() * size_of(DType::kFp32)) /
                             static_cast<double>(stretch));
  };
  return [whole = std::move(whole),
          recent = std::make_shared<Recent<std::string, at::Tensor>>(kPlaces, share)](
             const std::string& name, int64_t first, Buffer to) {
    const std::shared_ptr<const at::Tensor> tensor = recent->get(name, [&] { return whole(name); });
    convert(to, kernels::buffer_of(*tensor).slice(first, to.elements));
  };
}

TransformersModel::Tuning TransformersModel::tuning_for(const nn::DecoderOptions& options) const {
  Tuning tuning{options.lora, options.frozen};
  if (!options.lora.enabled) return tuning;
  // In a mixture, PEFT would take a short name to mean the experts too.
  tuning.lora.targets = facts().projections;
  options.lora.resolve_targets(tuning.lora.targets);  // refuses one that names nothing
  std::erase_if(tuning.lora.targets, [&](const auto& it) { return !options.lora.adapts(it); });
  return tuning;
}

TransformersModel::Opener& TransformersModel::opener() {
  static auto* const opener = new Opener;  // it may outlive the interpreter
  return *opener;
}

}  // namespace sluice::models
