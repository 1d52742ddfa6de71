#pragma once

#include <cstdint>

#include "sluice/core/buffer.h"
#include "sluice/core/error.h"
#include "sluice/core/numeric.h"

namespace sluice {

// Direct I/O moves whole, aligned pages, so everything that is allocated starts on one.
inline constexpr int64_t kPageBytes = 4096;

// What an allocation of `bytes` takes from any tier.
constexpr int64_t footprint(int64_t bytes) { return round_up(bytes, kPageBytes); }

// A typed view of bytes on any tier.
class Extent {
 public:
  Extent() = default;
  Extent(Tier tier, Buffer memory) : tier_(tier), shape_(memory) {}
  static Extent on_disk(int64_t offset, DType dtype, int64_t elements) {
    Extent extent(Tier::kNvme, {nullptr, elements, dtype});
    extent.disk_offset_ = offset;
    return extent;
  }

  Tier tier() const { return tier_; }
  DType dtype() const { return shape_.dtype; }
  int64_t elements() const { return shape_.elements; }
  int64_t bytes() const { return shape_.bytes(); }
  bool empty() const { return shape_.empty(); }

  Buffer memory() const {
    check(tier_ != Tier::kNvme, "an extent on disk was used as memory");
    return shape_;
  }
  int64_t disk_offset() const { return disk_offset_; }

  // As Buffer's.
  Extent view(DType type, int64_t count, int64_t byte_offset = 0) const {
    if (tier_ != Tier::kNvme) return {tier_, shape_.view(type, count, byte_offset)};
    check(byte_offset >= 0 && byte_offset + (count * size_of(type)) <= bytes(),
          "a view overruns its extent");
    return on_disk(disk_offset_ + byte_offset, type, count);
  }
  Extent slice(int64_t first, int64_t count) const {
    return view(dtype(), count, first * size_of(dtype()));
  }

 private:
  Tier tier_ = Tier::kHost;
  Buffer shape_;
  int64_t disk_offset_ = 0;
};

}  // namespace sluice
