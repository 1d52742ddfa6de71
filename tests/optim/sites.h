// Running one test wherever this layer's arithmetic runs: on each instruction set that this CPU
// has, and on a GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <ostream>
#include <vector>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "tests/support/devices.h"

namespace sluice::optim {

struct Site {
  DeviceKind kind = DeviceKind::kCpu;
  int64_t target = 0;  // Highway's; 0 is the best one

  friend std::ostream& operator<<(std::ostream& out, const Site& site) {
    return site.kind == DeviceKind::kCpu ? out << hwy::TargetName(site.target) : out << site.kind;
  }
};

inline std::vector<Site> all_sites() {
  std::vector<Site> sites{{DeviceKind::kCuda}};
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    sites.push_back({DeviceKind::kCpu, target});
  }
  return sites;
}

class SiteTest : public testing::TestWithParam<Site>, public Bench {
 protected:
  void SetUp() override {
    if (GetParam().kind == DeviceKind::kCuda) SLUICE_NEEDS_GPU();
    hwy::SetSupportedTargetsForTest(GetParam().target);
    open(Device::open(GetParam().kind));
  }

  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

#define SLUICE_ON_EVERY_SITE(Suite)                                 \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(all_sites()), \
                           testing::PrintToStringParamName())

// Normal values, each scaled by a power of two from 2^lowest to 2^highest.
inline std::vector<float> scattered(RandomKey key, int64_t count, int lowest, int highest) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    const auto above = static_cast<int>(key.with("scale").bits(i) % (highest - lowest + 1));
    values[i] = std::ldexp(key.normal(i), lowest + above);
  }
  return values;
}

// For comparisons that tell -0 from 0, and find a NaN equal to itself.
inline std::vector<uint32_t> bits_of(const std::vector<float>& values) {
  std::vector<uint32_t> bits;
  bits.reserve(values.size());
  for (const float value : values) bits.push_back(from_bits<uint32_t>(value));
  return bits;
}

}  // namespace sluice::optim
