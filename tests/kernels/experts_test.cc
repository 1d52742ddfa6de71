#include "src/kernels/experts.h"

#include <cmath>
#include <optional>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include "src/kernels/expand.h"
#include "tests/kernels/kernel_test.h"

namespace sluice::kernels {
namespace {

constexpr int64_t kRouted = 37;  // tokens
using Score = RoutingRule::Score;

class ExpertsTest : public KernelTest {
 protected:
  // No token takes the first expert, the fourth or the last.
  static at::Tensor uneven_choices(int64_t chosen) {
    const at::Tensor drawn = at::randint(0, 4, {kRouted, chosen}, at::kInt);
    return drawn.add(1).add_(drawn.ge(2));
  }
  static constexpr int64_t kExperts = 7;
};
INSTANTIATE_TEST_SUITE_P(, ExpertsTest, KernelTest::everywhere(), KernelTest::name);

std::vector<RoutingRule> routing_rules() {
  return {{5, 2, Score::kSoftmax},
          {128, 8, Score::kSoftmax, true},
          {60, 1, Score::kSoftmax},
          {512, 32, Score::kSigmoid, true, 2.5F},
          {96, 6, Score::kSigmoid, true, 1.5F, 8, 3},
          {6, 2, Score::kSigmoid, false, 1, 3, 1}};
}

TEST_P(ExpertsTest, RoutingTakesTheBestOfTheBestGroups) {
  for (const RoutingRule& rule : routing_rules()) {
    SCOPED_TRACE(str(rule.chosen, " of ", rule.experts));
    const at::Tensor logits = at::randn({kRouted, rule.experts}).to(at::kDouble).requires_grad_();
    const bool is_sigmoid = rule.score == Score::kSigmoid;
    const at::Tensor bias = at::randn({rule.experts}).mul_(is_sigmoid ? 0.2 : 0);
    const at::Tensor scores = is_sigmoid ? logits.sigmoid() : logits.softmax(1);
    const at::Tensor merits = scores.detach().add(bias).view({kRouted, rule.groups, -1});
    const at::Tensor of_groups = std::get<0>(merits.topk(2, 2)).sum(2, true);
    const at::Tensor least = std::get<0>(of_groups.topk(rule.chosen_groups, 1)).amin(1, true);
    const at::Tensor experts = std::get<1>(
        merits.masked_fill(of_groups.lt(least), -INFINITY).flatten(1).topk(rule.chosen, 1));
    at::Tensor weights = scores.gather(1, experts);
    weights =
        weights.mul(rule.scale).div(rule.normalizes ? weights.sum(1, true) : weights.new_ones({1}));
    const at::Tensor grad = exact(weights.sizes());
    weights.backward(grad);

    const at::Tensor given = on_device(logits, at::kFloat);
    const Choices actual =
        route(rule, given, is_sigmoid ? on_device(bias, at::kFloat) : at::Tensor());
    EXPECT_TRUE(actual.experts.cpu().equal(experts.to(at::kInt)));
    EXPECT_TRUE(is_close(actual.weights, weights));
    EXPECT_TRUE(is_close(route_backward(rule, given, actual.experts, on_device(grad, at::kFloat)),
                         logits.grad()));
  }
}

TEST_P(ExpertsTest, EqualOrOverflowedLogitsChooseTheFirstExperts) {
  for (const RoutingRule& rule : routing_rules()) {
    for (const float value : {0.0F, NAN, INFINITY, -INFINITY}) {
      const at::Tensor logits = on_device(at::zeros({3, rule.experts}).fill_(value), at::kFloat);
      EXPECT_TRUE(
          route(rule, logits, {}).experts.cpu().eq(at::arange(rule.chosen)).all().item<bool>())
          << value << " among " << rule.experts;
    }
  }
}

TEST_P(ExpertsTest, GroupedProductsGiveEachTokenItsExperts) {
  for (const auto& [inputs, outputs] : {std::pair{64, 272}, std::pair{16, 8}, std::pair{13, 7}}) {
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(str(inputs, " to ", outputs, transposed ? ", transposed" : ""));
      const at::Tensor experts = uneven_choices(3);
      const at::Tensor tokens = exact({kRouted, inputs});
      const at::Tensor matrices = exact({kExperts, inputs, outputs});
      const at::Tensor own = matrices.index_select(0, experts.flatten()).unflatten(0, {kRouted, 3});
      const at::Tensor expected = tokens.unsqueeze(1).bmm(own.sum(1)).squeeze(1);
      const at::Tensor grad = exact(expected.sizes());
      expected.backward(grad);

      const Permutation order(on_device(experts, at::kInt), kExperts);
      const at::Tensor rows = permute(order, tested(tokens));
      const at::Tensor given =
          transposed ? tested(matrices.mT().contiguous()).mT() : tested(matrices);
      EXPECT_TRUE(is_close(combine(order, grouped_product(rows, given, order.ends)), expected, 2));

      const at::Tensor sums = on_device(matrices.grad(), at::kFloat);
      on_device(at::zeros({kMiB}).fill_(NAN), at::kFloat);  // what the allocator hands out next
      add_grouped_product(sums, rows, permute(order, tested(grad)), order.ends);
      EXPECT_TRUE(is_close(sums.to(type()), matrices.grad().mul(2)));
      EXPECT_EQ(sums[3].count_nonzero().item<int64_t>(), 0);
    }
  }
}

TEST_P(ExpertsTest, GatesMatchTheirFormulas) {
  for (const Gating kind : {Gating::kSwiGlu, Gating::kClamped}) {
    for (const int64_t width : {13, 768, 4400}) {
      SCOPED_TRACE(str(width, kind == Gating::kClamped ? ", clamped" : ""));
      const bool clamps = kind == Gating::kClamped;
      const at::Tensor experts = uneven_choices(2);
      const Permutation order(on_device(experts, at::kInt), kExperts);
      const at::Tensor choices = order.choice_of_row.cpu();
      const at::Tensor input = exact({2 * kRouted, 2 * width}, 4);
      const at::Tensor bias = exact({kExperts, 2 * width}, clamps ? 1 : 0);
      const at::Tensor weights = exact({kRouted, 2});
      const at::Tensor both =
          input.add(bias.index_select(0, experts.flatten().index_select(0, choices)));
      const std::vector<at::Tensor> halves =
          clamps ? both.unflatten(1, {-1, 2}).unbind(2) : both.chunk(2, 1);
      const at::Tensor gate = clamps ? halves[0].clamp_max(7) : halves[0];
      const at::Tensor expected = gate.mul(gate.mul(clamps ? 1.702 : 1).sigmoid())
                                      .mul(clamps ? halves[1].clamp(-7, 7).add(1) : halves[1])
                                      .mul(weights.view({-1, 1}).index_select(0, choices));
      const at::Tensor grad = exact(expected.sizes());
      expected.backward(grad);

      const Gate given{kind,
                       clamps ? tested(bias) : at::Tensor(),
                       {on_device(experts, at::kInt), on_device(weights, at::kFloat)},
                       order.choice_of_row};
      EXPECT_TRUE(is_close(gate_forward(given, tested(input)), expected));
      const GateGradients actual = gate_backward(given, tested(grad), tested(input));
      EXPECT_TRUE(is_close(actual.input, input.grad()));
      EXPECT_TRUE(is_close(actual.weights, weights.grad()));
    }
  }
}

// tests/e2e holds the host's values to those of each format's own library.
TEST_P(ExpertsTest, ExpandingGivesTheHostsValues) {
  using formats::Packing;
  for (const Packing packing : {Packing::kNf4, Packing::kFp8, Packing::kMxfp4}) {
    const at::Tensor values = at::randn({67, 384});
    // A shard's blocks are aligned to no more than this.
    const at::Tensor blocks =
        at::zeros({4 + formats::packed_bytes(packing, values.numel())}, at::kByte);
    formats::pack(packing, buffer_of(values), 384, buffer_of(blocks.slice(0, 4)));
    const at::Tensor expected = values.new_empty(values.sizes());
    formats::expand(packing, buffer_of(blocks.slice(0, 4)), buffer_of(expected));
    EXPECT_LT(expected.sub(values).norm().item<float>(), 0.15 * values.norm().item<float>());

    const at::Tensor given = on_device(blocks, at::kByte).slice(0, 4);
    const auto expand_as = [&](at::IntArrayRef shape) {
      return expand(packing, buffer_of(given), shape, std::get<1>(GetParam()), device()).cpu();
    };
    const at::Tensor actual =
        packing == Packing::kMxfp4 ? expand_as({384, 67}).t() : expand_as({67, 384});
    EXPECT_TRUE(actual.equal(expected.to(type()))) << name_of(packing);
  }
}

}  // namespace
}  // namespace sluice::kernels
