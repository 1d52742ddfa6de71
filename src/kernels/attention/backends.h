// The back ends of attention, a file each. All but the reference need a build with CUDA, and are
// asked only about 16-bit heads on a GPU whose size is a multiple of 8, up to 256.
#pragma once

#include <cstdint>
#include <optional>

#include <ATen/Context.h>

#include "src/kernels/attention.h"

namespace sluice::kernels {

AttentionBackend cudnn_rows_attention();
AttentionBackend cudnn_ragged_attention();
AttentionBackend flash_attention();
AttentionBackend cudnn_forward_flash_backward();
AttentionBackend capped_attention();
AttentionBackend paged_attention();  // the only one of these that is asked about Pages
AttentionBackend reference_attention();

// What the fused back ends leave in Attended.
enum AttendedPart : uint8_t { kOutput, kLogSumExp, kRandomSeed, kRandomOffset };

// LibTorch's operators draw their masks from the device's generator. It is seeded while this lives,
// so that a recomputation repeats the mask.
class SeededDropout {
 public:
  SeededDropout(const Attention& attention, at::Device device) {
    if (attention.dropout.probability == 0) return;
    generator_ = at::globalContext().defaultGenerator(device);
    earlier_state_ = generator_->get_state();
    generator_->set_current_seed(attention.fused_seed);
  }
  SeededDropout(const SeededDropout&) = delete;
  SeededDropout& operator=(const SeededDropout&) = delete;
  ~SeededDropout() {
    if (generator_) generator_->set_state(earlier_state_);
  }

 private:
  std::optional<at::Generator> generator_;
  at::Tensor earlier_state_;
};

}  // namespace sluice::kernels
