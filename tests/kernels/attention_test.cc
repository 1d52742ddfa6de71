#include "src/kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randperm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include "tests/kernels/kernel_test.h"

namespace sluice::kernels {
namespace {

constexpr int64_t kHeads = 4;

struct Case {
  std::vector<int32_t> lengths;
  int64_t key_heads = 2;
  int64_t head_dim = 64;
  int64_t window = 0;
  bool deterministic = false;
  double soft_cap = 0;
  int64_t heads = kHeads;
};

Attended attend(const Attention& attention, const Heads& heads) {
  return preferred_backend(attention, heads.queries).attend(attention, heads);
}

class AttentionTest : public KernelTest {
 protected:
  // The queries, keys and values are views of one tensor, as in a layer.
  static kernels::Heads split(const at::Tensor& all, const Case& it) {
    const auto parts = all.split_with_sizes({it.heads, it.key_heads, it.key_heads}, 1);
    return {parts[0], parts[1], parts[2]};
  }

  kernels::Attention settings(const Case& it) {
    std::vector<int32_t> offsets{0};
    std::partial_sum(it.lengths.begin(), it.lengths.end(), std::back_inserter(offsets));
    segments_ = {it.lengths, on_device(at::tensor(offsets), at::kInt),
                 std::ranges::min(it.lengths) == std::ranges::max(it.lengths)};
    return {.segments = &segments_,
            .scale = 0.2,
            .window = it.window,
            .soft_cap = it.soft_cap,
            .deterministic = it.deterministic};
  }

  static at::Tensor expected_output(const at::Tensor& all, const Case& it,
                                    const at::Tensor& sinks = {}) {
    const at::Tensor segment =
        at::arange(std::ssize(it.lengths)).repeat_interleave(at::tensor(it.lengths).to(at::kLong));
    const at::Tensor index = at::arange(all.size(0));
    const at::Tensor back = index.unsqueeze(1).sub(index);
    const at::Tensor visible = segment.unsqueeze(1)
                                   .eq(segment)
                                   .logical_and(back.ge(0))
                                   .logical_and(back.lt(it.window > 0 ? it.window : all.size(0)));
    const auto [queries, keys, values] = split(all, it);
    if (it.soft_cap > 0 || sinks.defined()) {
      const auto by_head = [&](const at::Tensor& heads) {
        return heads.repeat_interleave(it.heads / heads.size(1), 1).transpose(0, 1);
      };
      at::Tensor scores = by_head(queries).bmm(by_head(keys).transpose(1, 2)).mul(0.2);
      if (it.soft_cap > 0) scores = scores.div(it.soft_cap).tanh().mul(it.soft_cap);
      scores = scores.masked_fill(visible.logical_not(), -INFINITY);
      if (sinks.defined())
        scores = at::cat({scores, sinks.view({-1, 1, 1}).expand({-1, all.size(0), 1})}, 2);
      return scores.softmax(2).narrow(2, 0, all.size(0)).bmm(by_head(values)).transpose(0, 1);
    }
    return at::scaled_dot_product_attention(queries.transpose(0, 1), keys.transpose(0, 1),
                                            values.transpose(0, 1), visible, 0, false, 0.2, true)
        .transpose(0, 1);
  }

 private:
  kernels::Segments segments_;
};
INSTANTIATE_TEST_SUITE_P(, AttentionTest, KernelTest::everywhere(), KernelTest::name);

int64_t tokens_of(const Case& it) { return std::reduce(it.lengths.begin(), it.lengths.end()); }

TEST_P(AttentionTest, EveryBackendMatchesAMaskedSoftmax) {
  const std::vector<Case> cases{{{192, 192}},
                                {{64, 64, 64}, 4, 128},
                                {{128}, 1, 16},
                                {{192, 192}, 2, 64, 0, true},
                                {{192, 192}, 2, 64, 50},
                                {{37, 37}},
                                {{150, 1, 9, 2}, 1, 24},
                                {{150, 1, 9, 2}, 2, 64, 4},
                                {{13, 5}, 2, 6},
                                {{192, 192}, 2, 128, 0, false, 3},
                                {{150, 1, 9, 65}, 1, 24, 0, false, 1},
                                {{230, 33}, 2, 256, 50, false, 5},
                                {{70}, 4, 144, 4, false, 50},
                                {{100, 28}, 1, 256, 40},
                                {{1, 300, 129, 1, 64, 2, 127, 5, 1}, 2, 128},
                                {{257, 3, 130}, 4, 96, 129},
                                {{131, 64}, 2, 256}};
  for (const Case& it : cases) {
    SCOPED_TRACE(str(join(it.lengths), " x ", it.head_dim, ", window ", it.window));
    const at::Tensor all = exact({tokens_of(it), kHeads + (2 * it.key_heads), it.head_dim});
    const at::Tensor expected = expected_output(all, it);
    const at::Tensor grad = exact(expected.sizes());
    expected.backward(grad);

    const kernels::Attention attention = settings(it);
    // What lies beyond the last token must not be used, not even with a weight of zero.
    const at::Tensor padded = at::cat({all, all.new_full({128, all.size(1), all.size(2)}, NAN)});
    const kernels::Heads heads = split(tested(padded).narrow(0, 0, all.size(0)), it);
    for (const AttentionBackend& backend : attention_backends(attention, heads.queries)) {
      SCOPED_TRACE(backend.name);
      heads.queries.new_full({4 * kMiB}, NAN);  // what the allocator hands out next
      const kernels::Attended attended = backend.forward(attention, heads);
      const kernels::Heads actual = backend.backward(attention, heads, attended, tested(grad));
      // The fused kernels also round the probabilities, and the scores' gradient.
      EXPECT_TRUE(is_close(attended[0], expected, 2));
      EXPECT_TRUE(is_close(actual.queries, split(all.grad(), it).queries, 3));
      EXPECT_TRUE(is_close(actual.keys, split(all.grad(), it).keys, 3));
      EXPECT_TRUE(is_close(actual.values, split(all.grad(), it).values, 3));
      EXPECT_TRUE(backend.forward(attention, heads)[0].equal(attended[0]));
    }
  }
}

TEST_P(AttentionTest, EveryBackendTakesSinks) {
  for (const Case& it : std::vector<Case>{{{192, 192}}, {{150, 1, 9, 2}, 2, 64, 50}, {{1, 1}}}) {
    const at::Tensor all = exact({tokens_of(it), kHeads + (2 * it.key_heads), it.head_dim});
    const at::Tensor sinks = exact({kHeads}, 1, 3);
    const at::Tensor expected = expected_output(all, it, sinks);
    const at::Tensor grad = exact(expected.sizes());
    expected.backward(grad);

    kernels::Attention attention = settings(it);
    attention.sinks = tested(sinks);
    const kernels::Heads heads = split(tested(all), it);
    for (const AttentionBackend& backend : attention_backends(attention, heads.queries)) {
      SCOPED_TRACE(str(backend.name, ", ", join(it.lengths)));
      const kernels::Attended attended = backend.attend(attention, heads);
      const kernels::Heads actual = backend.backward(attention, heads, attended, tested(grad));
      EXPECT_TRUE(is_close(attended[0], expected, 2));
      EXPECT_TRUE(is_close(actual.queries, split(all.grad(), it).queries, 3));
      EXPECT_TRUE(is_close(actual.keys, split(all.grad(), it).keys, 3));
      EXPECT_TRUE(is_close(actual.values, split(all.grad(), it).values, 3));
      EXPECT_TRUE(is_close(backend.sinks_backward(attention, attended, tested(grad)).to(type()),
                           sinks.grad(), 3));
    }
  }
}

// With a fixed mask the output is linear in the values, so <output, g> = <values, their gradient>.
// That holds only if the backward uses the forward's mask.
TEST_P(AttentionTest, DropoutRepeatsAndItsBackwardUsesTheSameMask) {
  for (const Case& it : std::vector<Case>{{{128, 128}}, {{140, 30}}}) {
    kernels::Attention attention = settings(it);
    attention.dropout = {0.5F, RandomKey(1), on_device(at::arange(tokens_of(it)), at::kLong)};
    attention.fused_seed = 7;
    const kernels::Heads heads = split(tested(exact({tokens_of(it), kHeads + 4, 64})), it);
    const kernels::Attended attended = attend(attention, heads);
    EXPECT_TRUE(attend(attention, heads)[0].equal(attended[0]));

    const at::Tensor& output = attended[0];
    const kernels::Heads grad =
        preferred_backend(attention, heads.queries).backward(attention, heads, attended, output);
    const auto dot = [](const at::Tensor& a, const at::Tensor& b) {
      return a.to(at::kDouble).mul(b).sum().item<double>();
    };
    EXPECT_NEAR(dot(heads.values, grad.values) / dot(output, output), 1, 0.01);

    attention.dropout.key = RandomKey(2);
    attention.fused_seed = 8;
    EXPECT_FALSE(attend(attention, heads)[0].equal(output));
  }
}

// With equal scores and values of 1, an output is the share of keys that is kept, over 1 - p.
TEST_P(AttentionTest, DropoutHasItsProbabilityAlsoBetweenSixteenths) {
  const Case it{{256, 256}};
  for (const float probability : {0.1F, 0.125F}) {
    kernels::Attention attention = settings(it);
    attention.dropout = {probability, RandomKey(1),
                         on_device(at::arange(tokens_of(it)), at::kLong)};
    const kernels::Heads heads =
        split(tested(at::ones({tokens_of(it), kHeads + 4, 64}, at::kDouble)), it);
    const at::Tensor output = attend(attention, heads)[0];
    // Rounding 0.1 to a sixteenth would be off by 2.8% or more.
    EXPECT_NEAR(output.to(at::kDouble).mean().item<double>(), 1, 0.01) << probability;
  }
}

// Whole sequences, with their keys and values in shuffled pages of a cache that is otherwise NaN.
class CacheTest : public AttentionTest {
 protected:
  void fill_cache(const Case& whole) {
    whole_ = whole;
    all_ = exact({tokens_of(whole), whole.heads + (2 * whole.key_heads), whole.head_dim}).detach();
    const int64_t sequences = std::ssize(whole.lengths);
    const int64_t width = ceil_div(std::ranges::max(whole.lengths), kPageTokens) + 3;
    table_ = at::randperm(sequences * width, at::kInt).view({sequences, width});
    std::vector<int32_t> places;
    for (const auto& [pages, length] : in_cache()) {
      for (int64_t i = 0; i < length; ++i) places.push_back(place_in_cache(pages, i));
    }
    cache_ = tested(
        all_.new_full({2, table_.numel() * kPageTokens, whole.key_heads, whole.head_dim}, NAN));
    store_in_cache(cache_, split(tested(all_), whole), upload(places, device()));
  }

  std::vector<Sequences::InCache> in_cache() const {
    std::vector<Sequences::InCache> all;
    for (const int32_t length : whole_.lengths) {
      const at::Tensor pages = table_[std::ssize(all)];
      all.push_back({{pages.const_data_ptr<int32_t>(), narrow<size_t>(pages.numel())}, length});
    }
    return all;
  }
  kernels::Pages pages() const {
    return {on_device(table_, at::kInt), upload(whole_.lengths, device()).sub(1)};
  }

  // So many of each sequence's last tokens ask, without sinks and with them.
  void expect_ends(kernels::Attention attention, const std::vector<int32_t>& asking) const {
    std::vector<int64_t> askers;
    int64_t end = 0;
    for (size_t i = 0; i < asking.size(); ++i) {
      end += whole_.lengths[i];
      for (int64_t back = asking[i]; back > 0; --back) askers.push_back(end - back);
    }
    kernels::Heads heads{split(tested(all_.index_select(0, at::tensor(askers))), whole_).queries,
                         cache_[0], cache_[1]};
    if (attention.sequences != nullptr) heads = attention.sequences->gather(heads);
    for (const at::Tensor& sinks : {at::Tensor(), exact({whole_.heads}, 1, 3).detach()}) {
      attention.sinks = tested(sinks);
      EXPECT_TRUE(is_close(attend(attention, heads)[0],
                           expected_output(all_, whole_, sinks).index_select(0, at::tensor(askers)),
                           2));
    }
  }

 private:
  Case whole_;
  at::Tensor all_;
  at::Tensor table_;
  at::Tensor cache_;
};
INSTANTIATE_TEST_SUITE_P(, CacheTest, KernelTest::everywhere(), KernelTest::name);

TEST_P(CacheTest, GivesTheEndsOfWholeSequences) {
  for (const auto& [window, cap] :
       std::vector<std::pair<int64_t, double>>{{0, 0}, {20, 0}, {0, 2}, {20, 2}}) {
    fill_cache({{300, 1, 37}, 2, 64, window, false, cap});
    for (const std::vector<int32_t>& asking : {std::vector{1, 1, 1}, std::vector{140, 1, 9}}) {
      const Sequences sequences(in_cache(), device());
      kernels::Attention attention = settings({asking, 2, 64, window, false, cap});
      attention.sequences = &sequences;
      expect_ends(attention, asking);
    }
  }
}

TEST_P(CacheTest, DecodesFromItsPages) {
  std::vector<int32_t> many(600, 1);  // so many that a split has several pages
  many[7] = 250;
  for (const Case& it : std::vector<Case>{{{300, 1, 37, 16, 17}},
                                          {{300, 1, 37, 32}, 2, 64, 20},
                                          {{150, 48}, 4, 128, 33, false, 2},
                                          {{90, 2}, 1, 24, 0, false, 0, 20},
                                          {{70, 15}, 2, 256, 0, false, 3},
                                          {many, 2, 16, 0, false, 0, 2}}) {
    SCOPED_TRACE(str(it.lengths[0], " x ", it.head_dim, ", window ", it.window));
    fill_cache(it);
    const kernels::Pages where = pages();
    kernels::Attention attention = settings(it);
    attention.pages = &where;
    expect_ends(attention, std::vector<int32_t>(it.lengths.size(), 1));
  }
}

}  // namespace
}  // namespace sluice::kernels
