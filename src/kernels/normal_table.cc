#include "src/kernels/normal_table.h"

#include <algorithm>
#include <thread>
#include <vector>

#include <ATen/ops/empty.h>

#include "src/kernels/cuda/launch.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

at::Tensor list_factors(int threads) {
  at::Tensor factors = at::empty({2, NormalTable::kValues}, at::kFloat);
  const int64_t each = ceil_div(NormalTable::kValues, threads);
  std::vector<std::jthread> workers;
  for (int64_t first = 0; first < NormalTable::kValues; first += each) {
    workers.emplace_back([first, each, values = factors.data_ptr<float>()] {
      for (int64_t bits = first; bits < std::min(first + each, NormalTable::kValues); ++bits) {
        values[bits] = RandomKey::radius(bits);
        values[NormalTable::kValues + bits] = RandomKey::cosine(bits);
      }
    });
  }
  return factors;
}

}  // namespace

NormalTable::NormalTable(at::Device gpu, int threads) : factors_(list_factors(threads).to(gpu)) {}

void NormalTable::draw([[maybe_unused]] RandomKey key, [[maybe_unused]] int64_t first,
                       std::span<float> to) const {
  const at::Tensor pinned =
      at::empty({std::ssize(to)}, at::TensorOptions(at::kFloat).pinned_memory(true));
  if constexpr (cuda::kBuilt)
    cuda::draw_normals(buffer_of(factors_), key, first, buffer_of(pinned));
  std::copy_n(pinned.const_data_ptr<float>(), to.size(), to.begin());
}

}  // namespace sluice::kernels
