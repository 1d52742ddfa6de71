#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace sluice {

enum class DType : uint8_t { kFp32, kBf16, kFp16, kFp64, kInt16, kInt32, kInt64, kByte };
constexpr auto enum_names(DType /*tag*/) {
  return std::array{"fp32", "bf16", "fp16", "fp64", "int16", "int32", "int64", "byte"};
}

constexpr int64_t size_of(DType dtype) {
  constexpr std::array<int64_t, 8> kBytes{4, 2, 2, 8, 2, 4, 8, 1};
  return kBytes.at(static_cast<size_t>(dtype));
}

// Where bytes rest. When training on the CPU, `device` is ordinary memory.
enum class Tier : uint8_t { kDevice, kHost, kNvme };
constexpr auto enum_names(Tier /*tag*/) { return std::array{"device", "host", "nvme"}; }
inline constexpr std::array kTiers{Tier::kDevice, Tier::kHost, Tier::kNvme};

// A typed view of host or device memory that someone else owns.
struct Buffer {
  void* data = nullptr;
  int64_t elements = 0;
  DType dtype = DType::kByte;

  int64_t bytes() const { return elements * size_of(dtype); }
  bool empty() const { return elements == 0; }

  // `count` elements from element `first` on. Checked.
  Buffer slice(int64_t first, int64_t count) const;
  // `count` elements of another type, from `byte_offset` on. Checked.
  Buffer view(DType type, int64_t count, int64_t byte_offset = 0) const;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// Converts between fp32, bf16 and fp16 in host memory, rounding to nearest even.
void convert(Buffer to, Buffer from);

}  // namespace sluice
