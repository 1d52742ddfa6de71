// Highway compiles this file once for each instruction set, and picks one at run time.

#include <algorithm>

#include "src/optim/gradient_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/optim/gradient_simd.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sluice::optim::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The squares need doubles, so the floats fill half a register. Memory is the limit even so.
using Doubles = hn::ScalableTag<double>;
using Floats = hn::Rebind<float, Doubles>;
using Vector = hn::Vec<Floats>;
constexpr Doubles kF64;
constexpr Floats kF32;
constexpr hn::Rebind<uint32_t, Doubles> kU32;
constexpr hn::Rebind<uint16_t, Doubles> kU16;

constexpr int64_t kPrefetchElements = 1024;

// accumulate_element() on a vector.
HWY_INLINE Vector accumulate_vector(AccumulateMode mode, Vector part, float* sum) {
  const Vector value = mode == AccumulateMode::kAdd ? hn::Add(hn::LoadU(kF32, sum), part) : part;
  if (mode != AccumulateMode::kMeasure) hn::StoreU(value, kF32, sum);
  return value;
}

// Rounds as round_to_bf16() does, because Highway's own conversion truncates in older versions.
HWY_INLINE Vector accumulate_vector(AccumulateMode /*mode*/, Vector part, Bf16* sum) {
  const auto bits = hn::BitCast(kU32, part);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
  const auto nearest = hn::ShiftRight<16>(hn::Add(bits, hn::Add(odd, hn::Set(kU32, 0x7FFF))));
  const auto rounded =
      hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(part)), hn::Set(kU32, 0x7FC0), nearest);
  hn::StoreU(hn::TruncateTo(kU16, rounded), kU16, sum);
  return hn::BitCast(kF32, hn::ShiftLeft<16>(rounded));
}

template <class Sum>
HWY_NOINLINE double accumulate_range(AccumulateMode mode, const float* part, Sum* sum,
                                     int64_t end) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(kF32));
  auto squared_norm = hn::Zero(kF64);
  int64_t i = 0;
  for (; i + lanes <= end; i += lanes) {
    const int64_t ahead = std::min(i + kPrefetchElements, end - 1);
    hwy::Prefetch(part + ahead);
    hwy::Prefetch(sum + ahead);
    const auto stored =
        hn::PromoteTo(kF64, accumulate_vector(mode, hn::LoadU(kF32, part + i), sum + i));
    squared_norm = hn::MulAdd(stored, stored, squared_norm);
  }
  double total = hn::GetLane(hn::SumOfLanes(kF64, squared_norm));
  for (; i < end; ++i) total += square(accumulate_element(mode, part[i], sum[i]));
  return total;
}

double accumulate_all(const GradientAccumulation& work) {
  return with_element_type(work.sum.dtype, [&]<class Sum>(Sum /*tag*/) {
    return accumulate_range(mode_of(work), work.part.as<float>(), work.sum.as<Sum>(),
                            work.sum.elements);
  });
}

}  // namespace
}  // namespace sluice::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::optim {

HWY_EXPORT(accumulate_all);

double accumulate_gradient_simd(const GradientAccumulation& work) {
  return HWY_DYNAMIC_DISPATCH(accumulate_all)(work);
}

}  // namespace sluice::optim
#endif
