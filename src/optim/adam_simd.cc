// Highway compiles this file once for each instruction set, and picks one at run time.

#include <algorithm>
#include <type_traits>

#include "src/optim/adam_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "src/optim/adam_simd.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sluice::optim::HWY_NAMESPACE {
namespace {

// Elsewhere Highway's MulAdd rounds twice, which would give other bits. Those targets take the
// scalar loop, whose fmaf is exact on any CPU.
#if HWY_NATIVE_FMA

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kF32;
constexpr hn::Rebind<uint32_t, Floats> kU32;
constexpr hn::Rebind<int32_t, Floats> kI32;
constexpr hn::Rebind<uint16_t, Floats> kU16;
constexpr hn::Rebind<int16_t, Floats> kI16;
constexpr hn::Rebind<hwy::float16_t, Floats> kF16;

// Hardware prefetchers stop at every page, and with five arrays that is often.
constexpr int64_t kPrefetchElements = 512;

HWY_INLINE Vector load(const float* from) { return hn::LoadU(kF32, from); }

HWY_INLINE Vector load(const Bf16* from) {
  return hn::BitCast(kF32, hn::ShiftLeft<16>(hn::PromoteTo(kU32, hn::LoadU(kU16, from))));
}

HWY_INLINE Vector load_masters(const float* weights, const int16_t* /*remainder*/, int64_t i) {
  return load(weights + i);
}

HWY_INLINE Vector load_masters(const Bf16* weights, const int16_t* remainder, int64_t i) {
  const auto signed_rest = hn::PromoteTo(kI32, hn::LoadU(kI16, remainder + i));
  return hn::BitCast(kF32, hn::Add(hn::BitCast(kI32, load(weights + i)), signed_rest));
}

HWY_INLINE Vector load_masters(const Fp16* /*weights*/, const float* remainder, int64_t i) {
  return load(remainder + i);
}

HWY_INLINE void store_masters(Vector masters, float* weights, int16_t* /*remainder*/, int64_t i) {
  hn::StoreU(masters, kF32, weights + i);
}

HWY_INLINE void store_masters(Vector masters, Bf16* weights, int16_t* remainder, int64_t i) {
  const auto bits = hn::BitCast(kU32, masters);
  const auto rounded = hn::ShiftRight<16>(hn::Add(bits, hn::Set(kU32, 0x8000)));
  hn::StoreU(hn::TruncateTo(kU16, rounded), kU16, weights + i);
  hn::StoreU(hn::BitCast(kI16, hn::TruncateTo(kU16, bits)), kI16, remainder + i);
}

// Targets with FMA convert in hardware, to nearest even.
HWY_INLINE void store_masters(Vector masters, Fp16* weights, float* remainder, int64_t i) {
  hn::StoreU(hn::BitCast(kU16, hn::DemoteTo(kF16, masters)), kU16,
             reinterpret_cast<uint16_t*>(weights + i));
  hn::StoreU(masters, kF32, remainder + i);
}

template <class Weight, class Gradient>
HWY_INLINE void prefetch(const AdamArrays<Weight, Gradient>& arrays, int64_t i) {
  hwy::Prefetch(arrays.weights + i);
  if constexpr (!std::is_same_v<Weight, float>) hwy::Prefetch(arrays.remainder + i);
  hwy::Prefetch(arrays.first_moment + i);
  hwy::Prefetch(arrays.second_moment + i);
  hwy::Prefetch(arrays.gradient + i);
}

// update_element() on the vector at `i`. See "Same bits everywhere" in adam_kernel.h.
template <class Weight, class Gradient>
HWY_INLINE void update_vector(const AdamScalars& k, Decay decay,
                              const AdamArrays<Weight, Gradient>& arrays, int64_t i) {
  using hn::Div, hn::Mul, hn::MulAdd, hn::Set, hn::Sqrt;
  const Vector w = load_masters(arrays.weights, arrays.remainder, i);
  const Vector g =
      MulAdd(Set(kF32, decay.l2), w, Mul(load(arrays.gradient + i), Set(kF32, k.gradient_scale)));
  const Vector m = MulAdd(Set(kF32, k.beta1), load(arrays.first_moment + i),
                          Mul(Set(kF32, k.one_minus_beta1), g));
  const Vector v = MulAdd(Set(kF32, k.beta2), load(arrays.second_moment + i),
                          Mul(Mul(Set(kF32, k.one_minus_beta2), g), g));
  const Vector direction = Div(m, MulAdd(Sqrt(v), Set(kF32, k.root_correction), Set(kF32, k.eps)));
  store_masters(MulAdd(Set(kF32, k.step_size), direction, Mul(w, Set(kF32, decay.shrink))),
                arrays.weights, arrays.remainder, i);
  hn::StoreU(m, kF32, arrays.first_moment + i);
  hn::StoreU(v, kF32, arrays.second_moment + i);
}

#endif  // HWY_NATIVE_FMA

// The arguments are copies, so the compiler knows that no store changes them, and keeps them in
// registers.
template <class Arrays>
HWY_NOINLINE void update_range(AdamScalars k, Decay decay, Arrays arrays, int64_t i, int64_t end) {
#if HWY_NATIVE_FMA
  const auto lanes = static_cast<int64_t>(hn::Lanes(kF32));
  for (; i + lanes <= end; i += lanes) {
    prefetch(arrays, std::min(i + kPrefetchElements, end - 1));
    update_vector(k, decay, arrays, i);
  }
#endif
  for (; i < end; ++i) update_element(k, decay, arrays, i);
}

void update(const AdamScalars& scalars, const AdamSlices& slices) {
  with_arrays(slices, [&](const auto& arrays) {
    update_range(scalars, scalars.decay, arrays, 0, slices.decayed);
    update_range(scalars, Decay{}, arrays, slices.decayed, slices.weights.elements);
  });
}

}  // namespace
}  // namespace sluice::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::optim {

HWY_EXPORT(update);

void adam_update_simd(const AdamScalars& scalars, const AdamSlices& slices) {
  HWY_DYNAMIC_DISPATCH(update)(scalars, slices);
}

}  // namespace sluice::optim
#endif
