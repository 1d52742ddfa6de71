// Wide memory accesses for kernels that stream through arrays.
#pragma once

#include <cstdint>
#include <cstring>

#include "sluice/core/numeric.h"

namespace sluice {

// Neighboring elements that one instruction loads or stores.
template <class T, int kWidth>
struct alignas(kWidth * sizeof(T)) Pack {
  static constexpr int kSize = kWidth;
  T values[kWidth];  // NOLINT(modernize-avoid-c-arrays): kernels have no std::array

  SLUICE_HOST_DEVICE T& operator[](int i) { return values[i]; }
  SLUICE_HOST_DEVICE T operator[](int i) const { return values[i]; }
};

// 16 bytes of fp32 and 8 of bf16, so that every access of a warp is one unbroken range.
inline constexpr int kPackWidth = 4;

// On a GPU the address must be aligned as the pack is.

template <int kWidth, class T>
SLUICE_HOST_DEVICE Pack<T, kWidth> load_pack(const T* from) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const Pack<T, kWidth>*>(from);
#else
  Pack<T, kWidth> pack;
  std::memcpy(&pack, from, sizeof pack);
  return pack;
#endif
}

template <int kWidth, class T>
SLUICE_HOST_DEVICE void store_pack(const Pack<T, kWidth>& pack, T* to) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Pack<T, kWidth>*>(to) = pack;
#else
  std::memcpy(to, &pack, sizeof pack);
#endif
}

// How many of `elements` can go in whole packs: none, unless every array is aligned for them.
template <class... T>
int64_t packed_elements(int64_t elements, const T*... arrays) {
  const bool aligned =
      ((reinterpret_cast<uintptr_t>(arrays) % sizeof(Pack<T, kPackWidth>) == 0) && ...);
  return aligned ? elements - (elements % kPackWidth) : 0;
}

}  // namespace sluice
