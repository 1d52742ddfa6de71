#include "src/kernels/fp8.h"

#include <array>
#include <cmath>

#include "src/kernels/fused.h"
#include "tests/kernels/kernel_test.h"
#include "tests/support/errors.h"

namespace sluice::kernels {
namespace {

constexpr Fp8Forms both(Fp8Format format) { return {format, true, true}; }

class Fp8Test : public KernelTest {
 protected:
  static at::Tensor widened(const kernels::Fp8Matrix& matrix) {
    return matrix.fp8.cpu().to(at::kDouble).mul(matrix.scale.cpu());
  }

  static void expect_same(const kernels::GemmOperand& actual,
                          const kernels::GemmOperand& expected) {
    EXPECT_EQ(actual.scale.item<float>(), expected.scale.item<float>());
    EXPECT_TRUE(widened(actual.straight()).equal(widened(expected.straight())));
    EXPECT_TRUE(widened(actual.transposed()).equal(widened(expected.transposed())));
  }

  // Rounds in every way, and expects LibTorch's codes at this scale.
  static void expect_rounded(const at::Tensor& values, Fp8Format format, double scale) {
    const auto type = format == Fp8Format::kE4M3 ? at::kFloat8_e4m3fn : at::kFloat8_e5m2;
    const at::Tensor expected =
        values.cpu().to(at::kFloat).div(scale).to(type).to(at::kDouble).mul(scale);
    const kernels::GemmOperand factor = kernels::to_fp8(values, both(format));
    const at::Tensor transposed = widened(factor.transposed());
    EXPECT_EQ(factor.scale.item<double>(), scale);
    EXPECT_TRUE(widened(factor.straight()).equal(expected));
    EXPECT_TRUE(transposed.slice(1, 0, values.size(0)).t().equal(expected));
    EXPECT_TRUE(transposed.slice(1, values.size(0)).eq(0).all().item<bool>());

    const kernels::GemmOperand one =
        kernels::to_fp8(values, {.format = format, .transposed = true});
    EXPECT_TRUE(widened(one.transposed()).equal(transposed));
    expect_same(kernels::to_fp8(values, both(format), one.scale), factor);
  }
};
INSTANTIATE_TEST_SUITE_P(, Fp8Test,
                         ::testing::Combine(::testing::Values(DeviceKind::kCpu, DeviceKind::kCuda),
                                            ::testing::Values(DType::kBf16)),
                         KernelTest::name);

struct Range {
  Fp8Format format;
  double largest_code;
  double guessed;  // what a sample's peak of 1 becomes
  double fitted;   // and the whole's, if the guess has failed
};
constexpr std::array kRanges{Range{Fp8Format::kE4M3, 448, 0x1p6, 0x1p7},
                             Range{Fp8Format::kE5M2, 57344, 0x1p8, 0x1p14}};

TEST_P(Fp8Test, RoundsAsLibTorchDoesWithRoomAboveTheSample) {
  for (const Range& range : kRanges) {
    for (const auto& [rows, width] : {std::pair{1, 16}, {128, 256}, {301, 144}}) {
      // Magnitudes from 1 down to where both formats run out.
      const at::Tensor values =
          tested(exact({rows, width}, 8).abs().neg().exp().mul(exact({rows, width}).sign()));
      values[-1][3].fill_(-1);
      expect_rounded(values, range.format, 1 / range.guessed);
    }
  }
}

TEST_P(Fp8Test, AValueThatTheSampleMissesIsNeverClipped) {
  for (const Range& range : kRanges) {
    // The last has more tiles than a correction has blocks.
    for (const auto& [rows, width] : {std::pair{2, 16}, {301, 144}, {34'000, 16}}) {
      const at::Tensor values = tested(exact({rows, width}).tanh());
      values[-1][0].fill_(1);
      const double fits = range.largest_code / range.guessed;
      values[-2][-1].fill_(-fits);
      expect_rounded(values, range.format, 1 / range.guessed);
      for (const double outlier : {fits * (1 + 0x1p-7), 0x1p20}) {
        values[-2][-1].fill_(-outlier);
        expect_rounded(values, range.format, std::ldexp(1, std::ilogb(outlier)) / range.fitted);
      }
    }
  }
}

TEST_P(Fp8Test, ASampleOfZerosLosesNothing) {
  for (const Range& range : kRanges) {
    const at::Tensor values = tested(exact({32, 48}).tanh().mul(0x1p-30));
    values[0][0].fill_(0x1p-30);
    values[-1].zero_();
    expect_rounded(values, range.format, 0x1p-30 / range.fitted);
  }
}

TEST_P(Fp8Test, ProductsAreThoseOfTheRoundedFactors) {
  for (const int64_t tokens : {1, 77, 512}) {
    const auto rounded = [&](int64_t rows, int64_t width, Fp8Format format) {
      return kernels::to_fp8(tested(exact({rows, width}, 0.1)), both(format));
    };
    const auto input = rounded(tokens, 208, Fp8Format::kE4M3);
    const auto weight = rounded(48, 208, Fp8Format::kE4M3);
    const auto grad = rounded(tokens, 48, Fp8Format::kE5M2);
    const at::Tensor bias = exact({48}, 0.1);
    EXPECT_TRUE(is_close(kernels::fp8_product(input.straight(), weight.straight(), tested(bias)),
                         widened(input.straight()).mm(widened(weight.straight()).t()).add(bias)));
    EXPECT_TRUE(is_close(kernels::fp8_product(grad.straight(), weight.transposed()),
                         widened(grad.straight()).mm(widened(weight.straight()))));

    const at::Tensor before = exact({48, 208}, 0.01);
    const at::Tensor sum = on_device(before, at::kFloat);
    const at::Tensor other_way = on_device(before.t().contiguous(), at::kFloat);
    kernels::add_fp8_product(sum, grad.transposed(), input.transposed());
    kernels::add_fp8_product(other_way, input.transposed(), grad.transposed());
    // Tensor cores keep about 14 bits of their partial sums, where is_close() expects 19.
    const at::Tensor expected =
        widened(grad.straight()).t().mm(widened(input.straight())).add(before);
    EXPECT_TRUE(is_close(sum, expected, 256));
    EXPECT_TRUE(is_close(other_way.t(), expected, 256));
  }
}

TEST_P(Fp8Test, ZerosStayZerosAndAnOverflowIsNotHidden) {
  const auto square = [&](int64_t row, float value) {
    const at::Tensor values = tested(exact({16, 16}, 0));
    values[row][0].fill_(value);
    const auto matrix = kernels::to_fp8(values, {.straight = true}).straight();
    return kernels::fp8_product(matrix, matrix).sum().item<float>();
  };
  for (const int64_t row : {0, 15}) {  // outside the sample, and in it
    EXPECT_EQ(square(row, 0), 0);
    EXPECT_TRUE(std::isnan(square(row, INFINITY)));
    EXPECT_TRUE(std::isnan(square(row, NAN)));
  }
}

// fused_test.cc holds the plain operators to autograd.
TEST_P(Fp8Test, OperatorsThatRoundGiveTheCodesOfTheirPlainResults) {
  const Fp8Forms forward = both(Fp8Format::kE4M3);
  const Fp8Forms backward = both(Fp8Format::kE5M2);
  for (const auto& [rows, width, outlier] :
       {std::tuple{2, 32, 1}, {301, 2080, 1}, {301, 2080, 1000}}) {
    const at::Tensor input = tested(exact({rows, width}));
    input[-2].slice(0, 0, width, width / 2).fill_(outlier);
    for (const NormKind kind : {NormKind::kRms, NormKind::kOffsetRms, NormKind::kLayer}) {
      const bool full = kind == NormKind::kLayer;
      const kernels::Norm norm{kind, 1e-5F, tested(exact({width}, 0.1, 1)),
                               full ? tested(exact({width})) : at::Tensor()};
      const at::Tensor residual = full ? tested(exact({rows, width})) : at::Tensor();
      const auto [sum, output] = kernels::norm_forward(norm, input, residual, forward);
      const kernels::Normed plain = kernels::norm_forward(norm, input, residual);
      EXPECT_TRUE(sum.equal(plain.sum));
      expect_same(output, kernels::to_fp8(plain.output, forward));
    }
    for (const Activation kind :
         {Activation::kSwiGlu, Activation::kGeGluTanh, Activation::kGeluTanh, Activation::kGelu}) {
      const at::Tensor output = kernels::activation_forward(kind, input);
      expect_same(kernels::activation_forward(kind, input, forward),
                  kernels::to_fp8(output, forward));
      expect_same(kernels::activation_backward(kind, output, input, backward),
                  kernels::to_fp8(kernels::activation_backward(kind, output, input), backward));
    }
  }
}

TEST(Fp8SupportTest, AmpereIsRefused) {
  EXPECT_THAT([] { kernels::require_fp8("A40", 8, 6); },
              throws<InputError>("A40", "8.6", "Use bf16"));
  EXPECT_NO_THROW(kernels::require_fp8("L40S", 8, 9));
  EXPECT_NO_THROW(kernels::require_fp8("H100", 9, 0));
}

}  // namespace
}  // namespace sluice::kernels
