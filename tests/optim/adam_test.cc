#include "src/optim/adam.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include <gmock/gmock.h>

#include "src/optim/state.h"
#include "tests/optim/sites.h"
#include "tests/support/errors.h"

namespace sluice::optim {
namespace {

struct Formats {
  DType weights = DType::kFp32;
  DType gradient = DType::kFp32;
};

constexpr std::array<Formats, 5> kFormats{{{DType::kFp32, DType::kFp32},
                                           {DType::kFp16, DType::kFp32},
                                           {DType::kFp32, DType::kBf16},
                                           {DType::kBf16, DType::kFp32},
                                           {DType::kBf16, DType::kBf16}}};

struct State {
  std::vector<float> master, first_moment, second_moment;
};

struct Problem {
  AdamStep step;
  State state;
  std::vector<float> gradient;  // exact in bf16, so that every format holds the same problem
  int64_t decayed = 0;
};

// Gradients and first moments are scattered from 2^lowest to 2^highest.
Problem make_problem(OptimizerType type, int64_t number, int64_t count, int lowest, int highest) {
  const RandomKey key(number);
  Problem problem{.step = {.config = {.type = type, .betas = {0.9, 0.95}, .weight_decay = 0.1},
                           .number = number,
                           .lr = 1e-2,
                           .gradient_scale = 0.7F},
                  .state = {.master = scattered(key.with("master"), count, lowest, 0),
                            .first_moment = scattered(key.with("first"), count, lowest, highest),
                            .second_moment = scattered(key.with("second"), count, lowest, highest)},
                  .gradient = scattered(key.with("gradient"), count, lowest, highest),
                  .decayed = count * 2 / 3};
  for (float& value : problem.state.second_moment) value *= value;
  for (float& value : problem.gradient) value = widen_bf16(round_to_bf16(value));
  return problem;
}

void expect_same_bits(const State& actual, const State& expected) {
  EXPECT_EQ(bits_of(actual.master), bits_of(expected.master));
  EXPECT_EQ(bits_of(actual.first_moment), bits_of(expected.first_moment));
  EXPECT_EQ(bits_of(actual.second_moment), bits_of(expected.second_moment));
}

// Solves `problem` on `bench`, with one call for each range between neighboring `cuts`.
State solve(Bench& bench, Problem problem, Formats formats, const std::vector<int64_t>& cuts) {
  const int64_t count = std::ssize(problem.gradient);
  const std::optional<DType> kept = remainder_dtype(formats.weights);
  const DType rest = kept.value_or(DType::kByte);
  std::vector<uint8_t> weights(count * size_of(formats.weights));
  std::vector<uint8_t> remainder(kept ? count * size_of(rest) : 0);
  std::vector<uint8_t> gradient(count * size_of(formats.gradient));
  State& state = problem.state;
  split_master(buffer_of(state.master), buffer_of(weights, formats.weights),
               buffer_of(remainder, rest));
  convert(buffer_of(gradient, formats.gradient), buffer_of(problem.gradient));

  const AdamSlices whole{bench.upload(weights, formats.weights), bench.upload(remainder, rest),
                         bench.upload(state.first_moment), bench.upload(state.second_moment),
                         bench.upload(gradient, formats.gradient)};
  for (size_t cut = 1; cut < cuts.size(); ++cut) {
    const int64_t first = cuts[cut - 1];
    const int64_t length = cuts[cut] - first;
    const auto part = [&](Buffer all) { return all.empty() ? all : all.slice(first, length); };
    adam_update(problem.step,
                {part(whole.weights), part(whole.remainder), part(whole.first_moment),
                 part(whole.second_moment), part(whole.gradient),
                 std::clamp<int64_t>(problem.decayed - first, 0, length)},
                bench.stream());
  }

  EXPECT_EQ(bench.download<uint8_t>(whole.gradient), gradient);
  weights = bench.download<uint8_t>(whole.weights);
  remainder = bench.download<uint8_t>(whole.remainder);
  join_master(buffer_of(state.master), buffer_of(weights, formats.weights),
              buffer_of(remainder, rest));
  state.first_moment = bench.download<float>(whole.first_moment);
  state.second_moment = bench.download<float>(whole.second_moment);
  return state;
}

// Slices of one element never fill a vector, so this is update_element() on the CPU, in fp32.
State solve_one_by_one(const Problem& problem) {
  std::vector<int64_t> cuts(problem.gradient.size() + 1);
  std::iota(cuts.begin(), cuts.end(), 0);
  Bench cpu;
  cpu.open(Device::open(DeviceKind::kCpu));
  return solve(cpu, problem, {}, cuts);
}

// torch.optim's documented algorithm, in double. The result of at most a dozen fp32 roundings lies
// within a dozen half-ulps of its terms' magnitudes; a sum that cancels is no more exact than that.
void expect_follows_torch(const Problem& problem, const State& actual) {
  constexpr double kError = 12 * 0x1p-24;
  const auto& [config, number, lr, gradient_scale] = problem.step;
  const auto [beta1, beta2] = config.betas;
  for (int64_t i = 0; i < std::ssize(problem.gradient); ++i) {
    const double decay = i < problem.decayed ? config.weight_decay : 0;
    const bool l2 = config.type == OptimizerType::kAdam;
    const double w = problem.state.master[i];
    const double clipped = double{problem.gradient[i]} * gradient_scale;
    const double penalty = l2 ? decay * w : 0;
    const double g = clipped + penalty;
    const double g_terms = std::abs(clipped) + std::abs(penalty);

    const double old_m = beta1 * problem.state.first_moment[i];
    const double old_v = beta2 * problem.state.second_moment[i];
    ASSERT_NEAR(actual.first_moment[i], old_m + ((1 - beta1) * g),
                kError * (std::abs(old_m) + ((1 - beta1) * g_terms)));
    ASSERT_NEAR(actual.second_moment[i], old_v + ((1 - beta2) * g * g),
                kError * (old_v + ((1 - beta2) * g_terms * g_terms)));

    const double m_hat = actual.first_moment[i] / (1 - std::pow(beta1, number));
    const double v_hat = actual.second_moment[i] / (1 - std::pow(beta2, number));
    const double change = lr * m_hat / (std::sqrt(v_hat) + config.eps);
    ASSERT_NEAR(actual.master[i], (l2 ? w : w - (lr * decay * w)) - change,
                kError * (std::abs(w) + std::abs(change)));
  }
}

class AdamTest : public SiteTest {};
SLUICE_ON_EVERY_SITE(AdamTest);

TEST_P(AdamTest, FollowsTorch) {
  constexpr int64_t kCount = 4099;
  for (const OptimizerType type : {OptimizerType::kAdamW, OptimizerType::kAdam}) {
    for (const int64_t number : {1, 2, 1000}) {
      const Problem problem = make_problem(type, number, kCount, -30, 4);  // eps matters to some
      for (const Formats formats : kFormats) {
        expect_follows_torch(problem, solve(*this, problem, formats, {0, kCount}));
      }
    }
  }
}

TEST_P(AdamTest, GivesTheScalarBitsInEveryFormatHoweverItIsCut) {
  constexpr int64_t kCount = 5003;
  for (const OptimizerType type : {OptimizerType::kAdamW, OptimizerType::kAdam}) {
    // From values that are denormal or zero, through ones whose squares are, to large ones.
    const Problem problem = make_problem(type, 3, kCount, -150, 20);
    const State expected = solve_one_by_one(problem);
    EXPECT_THAT(expected.second_moment, testing::Contains(testing::Truly([](float value) {
                  return std::fpclassify(value) == FP_SUBNORMAL;
                })));
    for (const Formats formats : kFormats) {
      expect_same_bits(solve(*this, problem, formats, {0, kCount}), expected);
      expect_same_bits(solve(*this, problem, formats, {0, 1, 1, 18, 1024, 2051, 4000, kCount}),
                       expected);
    }
  }
}

// Among ordinary values, a multiply-add that rounds twice shows in about one result of four.
TEST_P(AdamTest, GivesTheScalarBitsOverManySteps) {
  Problem problem = make_problem(OptimizerType::kAdamW, 1, 1021, -2, 0);
  for (; problem.step.number <= 10; ++problem.step.number) {
    const State expected = solve_one_by_one(problem);
    problem.state = solve(*this, problem, kFormats.back(), {0, 1021});
    expect_same_bits(problem.state, expected);
    std::ranges::rotate(problem.gradient, problem.gradient.begin() + 1);
  }
}

// With a rate of zero the masters stay, so they can be just those at which the rounding turns.
TEST_P(AdamTest, Fp16WeightsAreOnlyWrittenAndRoundToNearestEven) {
  std::vector<uint16_t> halves(0x7C00);  // every finite one from zero up
  std::iota(halves.begin(), halves.end(), 0);
  std::vector<float> exact(halves.size());
  convert(buffer_of(exact), buffer_of(halves, DType::kFp16));
  exact.push_back(65536);  // where infinity lies, for rounding

  std::vector<float> master;
  std::vector<uint16_t> expected;
  for (const uint16_t half : halves) {
    const float tie = (exact[half] + exact[half + 1]) / 2;
    for (const auto& [value, nearest] :
         {std::pair{std::nextafter(tie, 0.0F), half + 0}, std::pair{tie, half + (half % 2)},
          std::pair{std::nextafter(tie, 1e9F), half + 1}}) {
      master.insert(master.end(), {value, -value});
      expected.push_back(static_cast<uint16_t>(nearest));
      expected.push_back(static_cast<uint16_t>(nearest | 0x8000));
    }
  }

  const auto zeros = [&] { return allocate(std::ssize(master), DType::kFp32); };
  const Buffer nans = upload(std::vector<uint16_t>(master.size(), 0xFFFF), DType::kFp16);
  const AdamSlices slices{nans, upload(master), zeros(), zeros(), zeros()};
  adam_update({.lr = 0}, slices, stream());
  EXPECT_EQ(download<uint16_t>(slices.weights), expected);
  EXPECT_EQ(download<float>(slices.remainder), master);
}

TEST_P(AdamTest, Fp16WeightsFollowTheUpdatedMaster) {
  const Problem problem = make_problem(OptimizerType::kAdamW, 1, 1021, -2, 0);
  std::vector<float> updated = solve_one_by_one(problem).master;
  std::vector<uint16_t> expected(updated.size());
  convert(buffer_of(expected, DType::kFp16), buffer_of(updated));

  const auto& [master, first_moment, second_moment] = problem.state;
  const Buffer weights = allocate(std::ssize(master), DType::kFp16);
  adam_update(problem.step,
              {weights, upload(master), upload(first_moment), upload(second_moment),
               upload(problem.gradient), problem.decayed},
              stream());
  EXPECT_EQ(download<uint16_t>(weights), expected);
}

TEST_P(AdamTest, TouchesNothingOutsideItsSlice) {
  const Problem problem = make_problem(OptimizerType::kAdamW, 1, 200, -2, 0);
  const State updated = solve_one_by_one(problem);
  for (const auto& [first, last] : {std::pair{64, 64 + 37}, std::pair{3, 3 + 64}}) {
    State expected = problem.state;
    for (int i = first; i < last; ++i) {
      expected.master[i] = updated.master[i];
      expected.first_moment[i] = updated.first_moment[i];
      expected.second_moment[i] = updated.second_moment[i];
    }
    for (const Formats formats : kFormats) {
      expect_same_bits(solve(*this, problem, formats, {first, last}), expected);
    }
  }
}

TEST_P(AdamTest, LeavesPaddingAtZeroWithAnyEps) {
  const std::vector<float> zeros(35);
  const Problem padding{.step = {.config = {.eps = 1e-60, .weight_decay = 0.1}, .lr = 1},
                        .state = {zeros, zeros, zeros},
                        .gradient = zeros,
                        .decayed = 20};
  expect_same_bits(solve(*this, padding, kFormats.back(), {0, 35}), padding.state);
}

TEST_P(AdamTest, RefusesSlicesThatDoNotMatch) {
  const Buffer floats = allocate(8, DType::kFp32);
  const Buffer halves = allocate(8, DType::kBf16);
  const auto updating = [&](const AdamSlices& slices) {
    return [this, slices] { adam_update({}, slices, stream()); };
  };
  EXPECT_THAT(updating({halves, {}, floats, floats, floats}), throws<Error>("remainder"));
  EXPECT_THAT(updating({allocate(8, DType::kFp16), floats, floats, floats, halves}),
              throws<Error>("a gradient of bf16 for weights of fp16"));
  EXPECT_THAT(updating({floats, {}, floats.slice(0, 7), floats, floats}), throws<Error>("moment"));
  EXPECT_THAT(updating({floats, {}, floats, floats, halves.slice(0, 7)}), throws<Error>("weights"));
  EXPECT_THAT(updating({floats, {}, floats, floats, floats, 9}), throws<Error>("decay on 9 of 8"));
}

}  // namespace
}  // namespace sluice::optim
