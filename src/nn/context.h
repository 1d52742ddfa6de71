// What every part of a decoder is handed: one thing when it is built, and another when it runs.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "src/engine/pass.h"
#include "src/nn/micro_batch.h"
#include "src/nn/spec.h"

namespace sluice::nn {

// Where a part declares its parameters.
struct UnitBuilder {
  plan::ModelLayout& layout;
  const DecoderOptions& options;
  int unit;
  std::string prefix;  // of the tensors' names
  int layer = 0;

  // A layer's other units, which are added when they are first asked for.
  int adapter_unit() const;
  int experts_unit() const;
  int buffer_unit() const;
  // As ModelLayout::add_parameter(), for one of the model's own. model.freeze may hold it, and
  // lora.train_also may give it a trained copy.
  plan::ParameterId add(int to, std::vector<plan::NamedTensor> tensors,
                        int64_t padded_rows = 0) const;
  // This unit, and all that have been added since.
  std::vector<int> units() const;
  // A projection's matrix goes to the `usual` unit, unless it is packed.
  plan::ParameterId add_matrix(int usual, const std::vector<plan::NamedTensor>& tensors) const;
  // One of all experts. Under expert parallelism it is a unit of its own.
  plan::ParameterId add_experts_matrix(const plan::NamedTensor& tensor) const;
  // What using that parameter takes.
  int64_t expanded_bytes(plan::ParameterId id) const {
    return layout.units[id.unit].format.packing ? bytes(layout.at(id).elements()) : 0;
  }

  // Of so many activations.
  int64_t bytes(int64_t elements) const { return elements * size_of(options.precision); }
  // What a kernel's plain reference holds of them in fp32 temporaries, where that is what runs.
  int64_t reference_bytes(int64_t elements) const {
    return runs_references() ? 3 * elements * size_of(DType::kFp32) : 0;
  }
  bool runs_references() const {
    return options.device == DeviceKind::kCpu || options.precision == DType::kFp32;
  }
};

// The fp8 scales of the weights that have been rounded before. They are stale after an update.
using WeightScales = std::map<plan::ParameterId, at::Tensor>;

class LoadBalance;

// A part knows nothing of sharding: it gets whole weights, and one micro-batch.
struct Call : engine::WholeUnits {
  const MicroBatch& batch;
  bool adapters;  // else LoRA's are left out
  WeightScales& scales;
  LoadBalance* balance = nullptr;  // in a step's forward and backward

  // Both take a parameter's trained copy, if it has one.
  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): no part is given a WholeUnits
  at::Tensor weight(plan::ParameterId id) const { return WholeUnits::weight(in_use(id)); }
  at::Tensor gradient(plan::ParameterId id) const { return WholeUnits::gradient(in_use(id)); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
  plan::ParameterId in_use(plan::ParameterId id) const {
    return adapters ? layout.at(id).trained_copy.value_or(id) : id;
  }

  Call on(const MicroBatch& other) const { return {units(), other, adapters, scales}; }
  // Generation has too few tokens at a time to pay for rounding the weights.
  bool in_fp8() const { return layout.fp8 && batch.cache == nullptr; }
};

// `cost`, with these bytes moved as well.
inline plan::Cost moving(int64_t bytes, plan::Cost cost = {}) {
  cost.bytes += static_cast<double>(bytes);
  return cost;
}

}  // namespace sluice::nn
