#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "src/kernels/fp8.h"
#include "src/nn/context.h"

namespace sluice::nn {

// A sublayer's part of its BlockLayout, whose fields these mirror.
struct SublayerLayout {
  std::string name;
  std::string dropout_name;  // keys the mask of the dropout that follows it
  bool takes_fp8 = false;    // its input, in training
  bool reads_input = true;   // in backward; else only its first entry is made from it
  std::vector<plan::SavedEntry> saved;
  plan::Cost output;  // of making its result from what it has saved
  plan::Cost repeated;
  int64_t scratch_bytes_per_token = 0;  // the peak of its backward, beyond what it has saved
  int64_t fixed_scratch_bytes = 0;
  int64_t matrix_bytes = 0;
  int64_t exchanged_bytes_per_token = 0;
  int64_t routed_bytes_per_token = 0;
  int64_t cached_bytes_per_token = 0;
  int64_t window = 0;
  double bytes_per_micro_batch = 0;
};

// What a residual connection goes around: attention, an MLP or experts. It declares its parameters
// when it is built. `saved` has the tensors of each entry of its layout, in that order.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  virtual const SublayerLayout& layout() const = 0;
  // How the norm before it should hand over its input.
  virtual kernels::Fp8Forms input_forms(const Call& call) const = 0;
  // Whether, in this type and on this device, a CUDA graph can hold its part of a step of decoding.
  virtual bool decodes_without_host(const at::TensorOptions& /*options*/) const { return true; }

  // Fills the empty entries, each from the input and those before it, always with the same bits.
  // That is all of the forward but for the last projection, whose result backward does not need.
  virtual void recompute(const Call& call, const kernels::GemmOperand& input,
                         std::span<engine::SavedTensors> saved) const = 0;
  // The rest of the forward.
  virtual at::Tensor output(const Call& call, const kernels::GemmOperand& input,
                            std::span<engine::SavedTensors> saved) const = 0;
  // Returns the gradient of the input. It lets go of that and of each entry as soon as it can.
  virtual at::Tensor backward(const Call& call, const at::Tensor& grad_output,
                              kernels::GemmOperand input,
                              std::span<engine::SavedTensors> saved) const = 0;
  // In the place of output() or backward(), for an idle micro-batch: what other ranks need of it.
  virtual void serve(const Call& /*call*/, bool /*backward*/) const {}
};

// For an entry's last use: its memory is free as soon as the result is.
inline at::Tensor take(engine::SavedTensors& entry) { return std::exchange(entry, {}).at(0); }

// An entry that backward does not read, as where weights are frozen. It stays empty.
inline plan::SavedEntry unsaved(std::string name) { return {std::move(name)}; }

// An entry may hold a GEMM's operand. In fp8, any of its first three tensors may be large.
inline int counted_tensors(bool in_fp8) { return in_fp8 ? 3 : 1; }
inline engine::SavedTensors entry_of(const kernels::GemmOperand& operand) {
  return {operand.values, operand.fp8, operand.transposed_fp8, operand.scale};
}
inline kernels::GemmOperand operand_in(const engine::SavedTensors& entry) {
  if (entry.empty()) return {};
  return {entry.at(0), entry.at(1), entry.at(2), entry.at(3)};
}
inline kernels::GemmOperand take_operand(engine::SavedTensors& entry) {
  return operand_in(std::exchange(entry, {}));
}

}  // namespace sluice::nn
