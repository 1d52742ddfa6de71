#pragma once

#include <cstdint>
#include <span>

#include <ATen/core/Tensor.h>

#include "sluice/core/random.h"

namespace sluice::kernels {

// Draws RandomKey::normal() on a GPU, with the host's bits. A GPU's logarithm and cosine round in
// their own way, but each factor has only 2^24 values. So the host lists those, once.
class NormalTable {
 public:
  static constexpr int64_t kValues = int64_t{1} << 24U;  // of each factor

  NormalTable(at::Device gpu, int threads);

  // From index `first` on, into host memory. Any thread that is attached to the GPU may call it.
  void draw(RandomKey key, int64_t first, std::span<float> to) const;

 private:
  at::Tensor factors_;  // fp32 [2, kValues]: the radii, and the cosines
};

}  // namespace sluice::kernels
