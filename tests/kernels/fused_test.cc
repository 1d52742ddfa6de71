#include "src/kernels/fused.h"

#include <array>
#include <tuple>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/polar.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "src/kernels/normal_table.h"
#include "src/kernels/reference.h"
#include "tests/kernels/kernel_test.h"

namespace sluice::kernels {
namespace {

class FusedTest : public KernelTest {};
INSTANTIATE_TEST_SUITE_P(, FusedTest, KernelTest::everywhere(), KernelTest::name);

// Widths with and without 16-byte packs, and below and above what one block covers at once.
constexpr auto kShapes =
    std::to_array<std::pair<int64_t, int64_t>>({{1, 8}, {7, 35}, {530, 64}, {5, 1031}, {3, 4104}});

TEST_P(FusedTest, Norm) {
  for (const auto& [rows, width] : kShapes) {
    for (const NormKind kind : {NormKind::kRms, NormKind::kOffsetRms, NormKind::kLayer}) {
      SCOPED_TRACE(str(rows, " x ", width));
      const bool layer = kind == NormKind::kLayer;
      const at::Tensor input = exact({rows, width}, 2, 1);
      const at::Tensor residual = exact({rows, width});
      const at::Tensor weight = exact({width});
      const at::Tensor bias = layer ? exact({width}) : at::Tensor();
      const kernels::Norm norm{kind, 0.25F, tested(weight), tested(bias)};

      const auto [sum, output] = kernels::norm_forward(norm, tested(input), tested(residual));
      EXPECT_TRUE(is_close(sum, input.add(residual)));
      EXPECT_TRUE(kernels::norm_forward(norm, sum).output.equal(output));

      const at::Tensor leaf = sum.cpu().to(at::kDouble).requires_grad_();
      const at::Tensor expected =
          layer
              ? at::layer_norm(leaf, {width}, weight, bias, 0.25)
              : at::rms_norm(leaf, {width}, weight.add(kind == NormKind::kOffsetRms ? 1 : 0), 0.25);
      EXPECT_TRUE(is_close(output, expected));

      const at::Tensor grad = exact({rows, width});
      const at::Tensor bypass = exact({rows, width});
      const at::Tensor earlier = exact({width});
      expected.backward(grad);
      const at::Tensor grad_weight = on_device(earlier, at::kFloat);
      EXPECT_TRUE(
          is_close(kernels::norm_backward(norm, tested(grad), sum, tested(bypass), grad_weight),
                   leaf.grad().add(bypass)));
      EXPECT_TRUE(is_close(grad_weight, weight.grad().add(earlier)));
      EXPECT_TRUE(
          is_close(kernels::norm_backward(norm, tested(grad), sum, {}, grad_weight), leaf.grad()));
    }
  }
}

TEST_P(FusedTest, NormOfHeadsWithGapsBetweenTokens) {
  for (const auto& [tokens, heads, width] :
       std::vector<std::array<int64_t, 3>>{{3, 5, 128}, {2100, 4, 24}, {9, 1, 520}, {7, 3, 6}}) {
    SCOPED_TRACE(str(heads, " x ", width));
    const auto some = [count = heads](const at::Tensor& all) { return all.narrow(1, 1, count); };
    const at::Tensor all = exact({tokens, heads + 2, width});
    const at::Tensor weight = exact({width});
    const at::Tensor expected = at::rms_norm(some(all), {width}, weight, 0.25);
    const at::Tensor grad = exact(expected.sizes());
    expected.backward(grad);

    const kernels::Norm norm{NormKind::kRms, 0.25F, tested(weight)};
    const at::Tensor input = some(tested(all));
    const at::Tensor output = kernels::norm_forward(norm, input).output;
    EXPECT_TRUE(output.is_contiguous() && is_close(output, expected));
    const at::Tensor grad_all = input.new_zeros(all.sizes());
    const at::Tensor grad_weight = input.new_zeros({width}, at::kFloat);
    kernels::norm_backward(norm, tested(grad), input, {}, grad_weight, some(grad_all));
    EXPECT_TRUE(is_close(grad_all, all.grad()));
    EXPECT_TRUE(is_close(grad_weight, weight.grad()));
  }
}

TEST_P(FusedTest, RopeIsAComplexProduct) {
  for (const auto& [head_dim, turned] :
       std::vector<std::pair<int64_t, int64_t>>{{6, 6}, {64, 64}, {128, 128}, {128, 96}, {11, 4}}) {
    constexpr int64_t kTokens = 19;
    constexpr int64_t kRotated = 41;
    const at::Tensor angles = at::randn({11, turned / 2}, at::kDouble);
    const at::Tensor turns = at::polar(angles.new_ones(angles.sizes()), angles);
    const at::Tensor positions = at::randint(11, {kTokens});
    kernels::Rotation rotation{on_device(at::view_as_real(turns), at::kFloat),
                               on_device(positions, at::kInt)};

    const at::Tensor all = exact({kTokens, kRotated + 2, head_dim});
    const at::Tensor pairs =
        all.slice(1, 0, kRotated).slice(2, 0, turned).unflatten(2, {2, -1}).transpose(2, 3);
    const at::Tensor products =
        at::view_as_real(at::view_as_complex(pairs.contiguous())
                             .mul(turns.index_select(0, positions).unsqueeze(1)))
            .transpose(2, 3)
            .flatten(2);
    const at::Tensor expected = at::cat({products, all.slice(1, 0, kRotated).slice(2, turned)}, 2);
    const at::Tensor in_place = tested(all);
    kernels::rope(in_place.slice(1, 0, kRotated), in_place.slice(1, 0, kRotated), rotation);
    EXPECT_TRUE(is_close(in_place, at::cat({expected, all.slice(1, kRotated)}, 1)));

    const at::Tensor grad = exact(expected.sizes());
    expected.backward(grad);
    const at::Tensor grad_all = in_place.new_zeros(all.sizes());
    rotation.inverse = true;
    kernels::rope(grad_all.slice(1, 0, kRotated), tested(grad), rotation);
    EXPECT_TRUE(is_close(grad_all, all.grad()));
  }
}

TEST_P(FusedTest, Activations) {
  for (const auto& [rows, width] : kShapes) {
    for (const Activation kind :
         {Activation::kSwiGlu, Activation::kGeGluTanh, Activation::kGeluTanh, Activation::kGelu}) {
      const bool gated = kind == Activation::kSwiGlu || kind == Activation::kGeGluTanh;
      const at::Tensor input = exact({rows, gated ? 2 * width : width}, rows == 7 ? 60 : 2);
      const at::Tensor gate = input.slice(1, 0, width);
      const char* form = kind == Activation::kGelu ? "none" : "tanh";
      const at::Tensor curve = kind == Activation::kSwiGlu ? at::silu(gate) : at::gelu(gate, form);
      const at::Tensor expected = gated ? curve.mul(input.slice(1, width)) : curve;
      const at::Tensor grad = exact({rows, width});
      expected.backward(grad);
      EXPECT_TRUE(is_close(kernels::activation_forward(kind, tested(input)), expected));
      EXPECT_TRUE(
          is_close(kernels::activation_backward(kind, tested(grad), tested(input)), input.grad()));
    }
  }
}

TEST_P(FusedTest, DropoutDependsOnTheTokenAlone) {
  for (const int64_t width : {333, 2400}) {
    const at::Tensor ids = at::arange(200).mul(7);
    const at::Tensor input = exact({200, width});
    const at::Tensor values = tested(input);
    kernels::dropout(values, {0.25F, RandomKey(3), on_device(ids, at::kLong)});
    EXPECT_NEAR(values.eq(0).to(at::kFloat).mean().item<double>(), 0.25, 0.01);
    EXPECT_TRUE(is_close(values, input.mul(values.cpu().ne(0)).div(0.75)));

    const at::Tensor some =
        reference::dropout_factors({0.25F, RandomKey(3), ids.slice(0, 150)}, 0, width);
    EXPECT_TRUE(some.eq(0).equal(values.slice(0, 150).cpu().eq(0)));
  }
}

TEST_P(FusedTest, CrossEntropy) {
  for (const auto& [vocabulary, width, cap] :
       std::vector<std::tuple<int64_t, int64_t, double>>{{3, 64, 0},
                                                         {101, 101, 0},
                                                         {1031, 1088, 0},
                                                         {50257, 50304, 0},
                                                         {101, 101, 6},
                                                         {1031, 1088, 6}}) {
    constexpr int64_t kRows = 9;
    const at::Tensor logits = exact({kRows, width}, 3, 5);
    const at::Tensor targets = at::randint(vocabulary, {kRows});
    targets[1] = kUntrained;
    targets[2] = 0;
    targets[3] = vocabulary - 1;
    const at::Tensor real = logits.detach().slice(1, 0, vocabulary);
    targets[4] = real[4].argmax();
    targets[5] = real[5].argmin();
    const at::Tensor weights = exact({kRows}).detach();
    const at::Tensor capped = cap > 0 ? logits.div(cap).tanh().mul(cap) : logits;
    const at::Tensor expected =
        at::cross_entropy_loss(capped.slice(1, 0, vocabulary), targets, {}, at::Reduction::None)
            .neg();
    expected.backward(weights);

    const at::Tensor work = tested(logits);
    const at::Tensor where = on_device(targets, at::kInt);
    const kernels::TargetScores scores = kernels::cross_entropy(work, vocabulary, where, {}, cap);
    EXPECT_TRUE(is_close(scores.log_probabilities, expected));
    EXPECT_EQ(scores.hits[1].item<float>(), 0);
    EXPECT_EQ(scores.hits[4].item<float>(), 1);
    EXPECT_EQ(scores.hits[5].item<float>(), 0);
    EXPECT_TRUE(work.equal(tested(logits)));
    EXPECT_TRUE(is_close(
        kernels::cross_entropy(work, vocabulary, where, on_device(weights, at::kFloat), cap)
            .log_probabilities,
        expected));
    EXPECT_TRUE(is_close(work, logits.grad()));
    EXPECT_FALSE(work.slice(1, vocabulary).any().item<bool>());
  }
}

TEST_P(FusedTest, ProductsAndRowsAddUpInFp32) {
  const at::Tensor a = exact({300, 24});
  const at::Tensor b = exact({300, 40});
  const at::Tensor start = exact({24, 40});
  const at::Tensor sum = on_device(start, at::kFloat);
  kernels::add_product(sum, tested(a).t(), tested(b));
  EXPECT_TRUE(is_close(sum, start.add(a.t().mm(b))));

  const at::Tensor indices = at::randint(24, {300});
  const at::Tensor table = on_device(start, at::kFloat);
  kernels::add_rows(table, on_device(indices, at::kInt), tested(b));
  EXPECT_TRUE(is_close(table, start.index_add(0, indices, b)));
}

TEST(NormalTableTest, DrawsTheHostsBits) {
  SLUICE_NEEDS_GPU();
  const NormalTable table(torch_device(*Device::open(DeviceKind::kCuda)), 3);
  const RandomKey key(7);
  constexpr int64_t kFirst = int64_t{5} << 31U;
  std::vector<float> drawn(1'000'003);
  table.draw(key, kFirst, drawn);
  for (int64_t i = 0; i < std::ssize(drawn); ++i) ASSERT_EQ(drawn[i], key.normal(kFirst + i)) << i;
}

}  // namespace
}  // namespace sluice::kernels
