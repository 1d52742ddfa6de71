#include "src/kernels/lora_activation.h"

#include <cmath>
#include <tuple>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include "src/kernels/reference.h"
#include "tests/kernels/kernel_test.h"

namespace sluice::kernels {
namespace {

class LoraActivationTest : public KernelTest {
 protected:
  // The oracle is an MLP's middle as PEFT has it, where `grad_narrow` comes from the last adapter.
  void expect_autograds_results(Activation kind, int64_t tokens, int64_t width, int64_t rank,
                                float probability) const {
    SCOPED_TRACE(str(tokens, " x ", width, ", rank ", rank, ", dropout ", probability));
    const at::Tensor input = exact({tokens, 2 * width}, 2);
    const at::Tensor narrow = exact({tokens, 3, rank});
    const at::Tensor matrices = exact({width, 3, rank}, 1 / std::sqrt(rank));
    const at::Tensor grad = exact({tokens, width});
    const at::Tensor grad_narrow = narrow.select(1, 2).detach();
    const at::Tensor ids = at::arange(tokens).mul(7);
    const at::Tensor kept = reference::dropout_factors({probability, RandomKey(3), ids}, 0, width);

    const auto adapted = [&](int i) {
      return input.narrow(1, i * width, width)
          .addmm(narrow.select(1, i), matrices.select(1, i).t());
    };
    const at::Tensor curve =
        kind == Activation::kSwiGlu ? at::silu(adapted(0)) : at::gelu(adapted(0), "tanh");
    const at::Tensor output = curve.mul(adapted(1));
    const at::Tensor product = output.mul(kept).mm(matrices.select(1, 2));
    output.mul(grad).sum().add(product.mul(grad_narrow).sum()).backward();

    LoraActivation lora{kind,
                        tested(narrow.narrow(1, 0, 2)),
                        tested(matrices),
                        {probability, RandomKey(3), on_device(ids, at::kLong)}};
    const LoraActivated made = kernels::activation_forward(lora, tested(input));
    EXPECT_TRUE(is_close(made.output, output));
    // A product has the rounding of its factor, and is rounded again here.
    EXPECT_TRUE(is_close(made.by_token.to(type()), product, 2));

    lora.narrow = tested(narrow);
    const LoraActivationGradients grads =
        kernels::activation_backward(lora, tested(grad), tested(input));
    EXPECT_TRUE(is_close(grads.input, input.grad()));
    for (int i = 0; i < 3; ++i) {
      const at::Tensor by_token = i < 2 ? narrow.grad().select(1, i) : product;
      EXPECT_TRUE(is_close(grads.by_token.select(1, i).to(type()), by_token, 2)) << i;
      EXPECT_TRUE(
          is_close(grads.by_column.select(1, i).to(type()), matrices.grad().select(1, i), 2))
          << i;
    }
    EXPECT_TRUE(grads.by_token.select(1, 2).equal(made.by_token));
  }
};
INSTANTIATE_TEST_SUITE_P(, LoraActivationTest, KernelTest::everywhere(), KernelTest::name);

TEST_P(LoraActivationTest, MatchesAutogradAtEachRank) {
  for (const int64_t rank : {1, 5, 16, 17, 32}) {
    expect_autograds_results(Activation::kSwiGlu, 77, 520, rank, 0);
    expect_autograds_results(Activation::kGeGluTanh, 130, 264, rank, 0.25F);
  }
}

// The last has more tiles of tokens than there are blocks for them.
TEST_P(LoraActivationTest, MatchesAutogradAtEachShape) {
  for (const auto& [tokens, width] : std::vector<std::tuple<int64_t, int64_t>>{
           {1, 2048}, {64, 8}, {33, 101}, {32, 256}, {1600, 4104}}) {
    expect_autograds_results(Activation::kSwiGlu, tokens, width, 16, 0.1F);
  }
}

}  // namespace
}  // namespace sluice::kernels
