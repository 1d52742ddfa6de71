// The oracle is the update of fp32 state, which adam_test.cc holds to torch.optim.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include <gmock/gmock.h>

#include "src/optim/adam.h"
#include "src/optim/state.h"
#include "tests/optim/sites.h"

namespace sluice::optim {
namespace {

constexpr std::array kCompactFormats{StateFormat::kBf16, StateFormat::kInt8};
constexpr int64_t kParameters = int64_t{257} * kGroupElements;

using Values = std::array<std::vector<float>, kStateParts.size()>;

// The bits after the leading one that each part keeps.
int fraction_bits(StateFormat format, size_t part) {
  return format == StateFormat::kBf16 ? 7 : std::array{15, 3, 4}.at(part);
}

// A unit's state on a bench.
class StoredUnit {
 public:
  StoredUnit(Bench& bench, StateFormat format, Values values) : bench_(bench), format_(format) {
    for (size_t i = 0; i < kStateParts.size(); ++i) {
      const auto [type, companion, group] = stored_types(kStateParts.at(i), format, DType::kBf16);
      const DType other = companion.value_or(DType::kByte);
      std::vector<uint8_t> main(kParameters * size_of(type));
      std::vector<uint8_t> beside(companion ? kParameters / group * size_of(other) : 0);
      store_state(kStateParts.at(i), buffer_of(values.at(i)), buffer_of(main, type),
                  buffer_of(beside, other));
      arrays_.at(i) = {bench.upload(main, type), bench.upload(beside, other)};
    }
  }

  void update(AdamStep step, Buffer gradient, const std::vector<int64_t>& cuts = {0, kParameters}) {
    constexpr int64_t kDecayed = int64_t{100} * kGroupElements;
    step.config.state = format_;
    for (size_t cut = 1; cut < cuts.size(); ++cut) {
      const int64_t first = cuts[cut - 1];
      const int64_t count = cuts[cut] - first;
      const auto part = [&](Buffer all) {
        return all.empty() ? all
                           : all.slice(first * all.elements / kParameters,
                                       count * all.elements / kParameters);
      };
      const auto& [master, m, v] = arrays_;
      adam_update(step,
                  {part(master[0]), part(master[1]), part(m[0]), part(v[0]), part(gradient),
                   std::clamp<int64_t>(kDecayed - first, 0, count), part(m[1]), part(v[1]),
                   RandomKey(step.number), first},
                  bench_.stream());
    }
  }

  Values values() const {
    Values all;
    for (size_t i = 0; i < kStateParts.size(); ++i) {
      const auto [main, beside] = arrays_.at(i);
      auto main_bytes = bench_.download<uint8_t>(main);
      auto beside_bytes = bench_.download<uint8_t>(beside);
      all.at(i).resize(kParameters);
      load_state(kStateParts.at(i), buffer_of(all.at(i)), buffer_of(main_bytes, main.dtype),
                 buffer_of(beside_bytes, beside.dtype));
    }
    return all;
  }

 private:
  Bench& bench_;
  StateFormat format_;
  std::array<std::array<Buffer, 2>, kStateParts.size()> arrays_;
};

Values scattered_state(int lowest, int highest) {
  Values values;
  for (size_t i = 0; i < values.size(); ++i)
    values.at(i) = scattered(RandomKey(i), kParameters, lowest, highest);
  for (float& value : values[2]) value *= value;
  return values;
}

std::vector<float> filled(float value) { return std::vector<float>(kParameters, value); }

double mean_of(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Each is one of the two neighbours of the exact value, but for a code that is out of range.
void expect_rounded(StateFormat format, size_t part, const std::vector<float>& actual,
                    const std::vector<float>& exact) {
  const auto magnitude = [](float value) { return std::abs(value); };
  const bool is_coded = format == StateFormat::kInt8 && part > 0;
  for (int64_t i = 0; i < kParameters; ++i) {
    const auto group =
        std::span(exact).subspan(i / kGroupElements * kGroupElements, kGroupElements);
    const float floor = is_coded ? std::abs(std::ranges::max(group, {}, magnitude)) * 0x1p-15F : 0;
    const float step = std::ldexp(1.0F, std::ilogb(exact[i]) - fraction_bits(format, part));
    ASSERT_NEAR(actual[i], exact[i], std::max(step, std::abs(exact[i]) < floor ? floor : 0))
        << part << " at " << i;
    ASSERT_TRUE(part != 2 || actual[i] > 0);
  }
}

class CompactTest : public SiteTest {};
SLUICE_ON_EVERY_SITE(CompactTest);

TEST_P(CompactTest, RoundsTheExactUpdateToANeighbour) {
  const Buffer gradient = upload(scattered(RandomKey(7), kParameters, -18, 0));
  for (const StateFormat format : kCompactFormats) {
    for (const OptimizerType type : {OptimizerType::kAdamW, OptimizerType::kAdam}) {
      const AdamStep step{{.type = type, .weight_decay = 1e-3}, 3, 1e-2, 0.7F};
      StoredUnit compact(*this, format, scattered_state(-18, 0));
      StoredUnit exact(*this, StateFormat::kFp32, compact.values());
      compact.update(step, gradient);
      exact.update(step, gradient);
      for (size_t i = 0; i < kStateParts.size(); ++i) {
        expect_rounded(format, i, compact.values().at(i), exact.values().at(i));
      }
    }
  }
}

// Every change here is far below half a step, so rounding to nearest would leave all as it was.
TEST_P(CompactTest, SmallChangesAddUp) {
  const Buffer gradient = allocate(kParameters, DType::kFp32);
  for (const StateFormat format : kCompactFormats) {
    const Values start{filled(1.5F), filled(-1), filled(1.5F)};
    StoredUnit compact(*this, format, start);
    StoredUnit exact(*this, StateFormat::kFp32, start);
    const double lr = std::ldexp(0.05, -fraction_bits(format, 0));
    for (int64_t number = 10'000; number < 10'200; ++number) {
      for (StoredUnit* unit : {&compact, &exact})
        unit->update({{.betas = {0.999, 0.999}}, number, lr}, gradient);
    }
    for (size_t i = 0; i < kStateParts.size(); ++i) {
      const double moved = mean_of(exact.values().at(i)) - start.at(i)[0];
      // About 4 standard errors of the mean for the coarsest, the first moment's code.
      EXPECT_NEAR(mean_of(compact.values().at(i)) - start.at(i)[0], moved, 0.03 * std::abs(moved))
          << i;
    }
  }
}

TEST_P(CompactTest, GivesTheSameBitsEverywhereHoweverItIsCutOrReloaded) {
  std::vector<float> wide = scattered(RandomKey(7), kParameters, -90, 10);
  std::vector<uint16_t> narrow(kParameters);
  convert(buffer_of(narrow), buffer_of(wide));
  convert(buffer_of(wide), buffer_of(narrow));
  for (const StateFormat format : kCompactFormats) {
    const auto step = [](int64_t number) { return AdamStep{{.weight_decay = 0.1}, number, 1e-2}; };
    Values actual = scattered_state(-140, 10);
    for (int64_t number = 1; number <= 5; ++number) {
      StoredUnit unit(*this, format, actual);
      unit.update(step(number), upload(narrow), {0, 32, 32, 3232, 4096, kParameters});
      actual = unit.values();
    }

    hwy::SetSupportedTargetsForTest(all_sites().back().target);  // the plainest
    Bench cpu;
    cpu.open(Device::open(DeviceKind::kCpu));
    StoredUnit unbroken(cpu, format, scattered_state(-140, 10));
    for (int64_t number = 1; number <= 5; ++number) unbroken.update(step(number), cpu.upload(wide));
    const Values expected = unbroken.values();
    hwy::SetSupportedTargetsForTest(GetParam().target);
    for (size_t i = 0; i < kStateParts.size(); ++i)
      EXPECT_EQ(bits_of(actual.at(i)), bits_of(expected.at(i)));
  }
}

TEST_P(CompactTest, PaddingStaysZeroBesideOtherParameters) {
  std::vector<float> gradient = filled(0);
  gradient[0] = 1;
  for (const StateFormat format : kCompactFormats) {
    StoredUnit unit(*this, format, {filled(0), filled(0), filled(0)});
    for (int64_t number = 1; number <= 3; ++number)
      unit.update({.number = number, .lr = 1}, upload(gradient));
    EXPECT_EQ(std::ranges::count(unit.values()[0], 0), kParameters - 1);
  }
}

}  // namespace
}  // namespace sluice::optim
