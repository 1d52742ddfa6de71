#include "src/kernels/cuda/rounding.cuh"

namespace sluice::kernels::cuda {
namespace {

using rounding::Values;

struct Stored {
  static constexpr int kParts = 1;
  int packs;
  const Values* values;

  __device__ Pack<Values, kParts> operator()(int64_t row, int i) const {
    return {{values[row * packs + i]}};
  }
};

}  // namespace

void round_to_fp8(Buffer values, const Fp8Result& result) {
  const int packs = narrow<int>(values.elements / result.rows / Values::kSize);
  const Stored source{packs, values.as<Values>()};
  result.format == Fp8Format::kE4M3 ? rounding::launch<Fp8Format::kE4M3>(source, result)
                                    : rounding::launch<Fp8Format::kE5M2>(source, result);
}

}  // namespace sluice::kernels::cuda
