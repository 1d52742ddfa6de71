#include "src/kernels/reference.h"

#include <algorithm>
#include <limits>

#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/stack.h>

#include "src/kernels/attention/backends.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

// Some queries of one segment, with the keys that any of them sees. Its matrices are fp32 and
// batched by key head; the queries of the heads that share one are stacked as rows.
class Tile {
 public:
  // The segment's keys begin at `key_start`, and a query's own key is `shift` places after it.
  struct Place {
    int64_t key_start;
    int64_t shift;
    int64_t first_query;
    int64_t end;
  };

  Tile(const Attention& attention, const Heads& heads, Place place)
      : attention_(attention),
        heads_(heads),
        key_start_(place.key_start),
        first_query_(place.first_query),
        end_(place.end),
        first_key_(attention.window > 0
                       ? std::max(key_start_, first_query_ + place.shift - attention.window + 1)
                       : key_start_),
        keys_(end_ + place.shift - first_key_) {}

  // [key heads, group * queries, head_dim] from, and back into, a tensor shaped like the queries.
  at::Tensor per_query(const at::Tensor& all) const {
    return query_view(all).to(at::kFloat).reshape({key_heads(), -1, all.size(2)});
  }
  void store_per_query(const at::Tensor& all, const at::Tensor& rows) const {
    const at::Tensor view = query_view(all);
    view.copy_(rows.view(view.sizes()));
  }

  // [key heads, keys, head_dim]. A view, if `all` is fp32.
  at::Tensor per_key(const at::Tensor& all) const {
    return all.narrow(0, first_key_, keys_).transpose(0, 1).to(at::kFloat);
  }

  // [key heads, group * queries, keys]
  at::Tensor scores() const {
    const at::Tensor raw =
        per_query(heads_.queries).bmm(per_key(heads_.keys).transpose(1, 2)).mul_(attention_.scale);
    const double cap = attention_.soft_cap;
    return cap > 0 ? raw.div_(cap).tanh_().mul_(cap) : raw;
  }

  // The gradient of the products of queries and keys, from that of the scores.
  at::Tensor scores_backward(const at::Tensor& grad) const {
    const double cap = attention_.soft_cap;
    if (cap > 0) grad.mul_(scores().div_(cap).square_().neg_().add_(1));
    return grad.mul_(attention_.scale);
  }

  at::Tensor masked_scores() const {
    const at::Tensor scores = this->scores();
    const int64_t queries = end_ - first_query_;
    const int64_t diagonal = keys_ - queries;
    const at::Tensor hide =
        scores.new_full({queries, keys_}, -std::numeric_limits<float>::infinity());
    const at::Tensor mask = hide.triu(diagonal + 1);
    if (attention_.window > 0) mask.add_(hide.tril(diagonal - attention_.window));
    scores.view({-1, queries, scores.size(2)}).add_(mask);
    return scores;
  }

  // `matrix`, which is shaped like the probabilities, after dropout.
  at::Tensor dropped(const at::Tensor& matrix) const {
    const kernels::Dropout& dropout = attention_.dropout;
    if (dropout.probability == 0) return matrix;
    std::vector<at::Tensor> of_head;
    for (int64_t head = 0; head < heads_.queries.size(1); ++head) {
      const kernels::Dropout mask{dropout.probability,
                                  dropout.key.with(attention_.first_head + head),
                                  dropout.token_ids.slice(0, first_query_, end_)};
      of_head.push_back(reference::dropout_factors(mask, first_key_ - key_start_, keys_));
    }
    return at::stack(of_head).view(matrix.sizes()).mul_(matrix);
  }

 private:
  int64_t key_heads() const { return heads_.keys.size(1); }
  at::Tensor query_view(const at::Tensor& all) const {
    return all.slice(0, first_query_, end_).transpose(0, 1);
  }

  const Attention& attention_;
  const Heads& heads_;
  int64_t key_start_;
  int64_t first_query_;
  int64_t end_;
  int64_t first_key_;
  int64_t keys_;
};

template <class Visit>
void for_each_tile(const Attention& attention, const Heads& heads, Visit visit) {
  const kernels::Sequences* cached = attention.sequences;
  int64_t start = 0;
  for (size_t i = 0; i < attention.segments->lengths.size(); ++i) {
    const int64_t end = start + attention.segments->lengths[i];
    const int64_t key_start = cached != nullptr ? cached->starts[i] : start;
    const int64_t shift = cached != nullptr ? key_start + cached->lengths[i] - end : 0;
    for (int64_t first = start; first < end; first += kAttentionTile) {
      visit(
          Tile(attention, heads, {key_start, shift, first, std::min(first + kAttentionTile, end)}));
    }
    start = end;
  }
}

Attended tiled_forward(const Attention& attention, const Heads& heads) {
  at::Tensor output = heads.queries.new_empty(heads.queries.sizes());
  Attended attended{output};
  if (attention.sinks.defined()) {
    attended.push_back(output.new_empty({output.size(0), output.size(1)}, at::kFloat));
  }
  for_each_tile(attention, heads, [&](const Tile& tile) {
    const at::Tensor scores = tile.masked_scores();
    tile.store_per_query(output, tile.dropped(scores.softmax(-1)).bmm(tile.per_key(heads.values)));
    if (attention.sinks.defined()) {
      tile.store_per_query(attended[kLogSumExp].unsqueeze(2), scores.logsumexp(-1));
    }
  });
  return attended;
}

Attended reference_forward(const Attention& attention, const Heads& heads) {
  if (attention.pages == nullptr) return tiled_forward(attention, heads);
  const std::vector table = download<int32_t>(attention.pages->table);
  std::vector<Sequences::InCache> all;
  for (const int32_t position : download<int32_t>(attention.pages->positions)) {
    all.push_back(
        {std::span(table).subspan(all.size() * attention.pages->table.size(1)), position + 1});
  }
  const Segments last_tokens{std::vector<int32_t>(all.size(), 1)};
  const Sequences sequences(all, heads.queries.device());
  Attention unpaged = attention;
  unpaged.segments = &last_tokens;
  unpaged.sequences = &sequences;
  return tiled_forward(unpaged, sequences.gather(heads));
}

Heads tiled_backward(const Attention& attention, const Heads& heads, const Attended& saved,
                     const at::Tensor& grad_output) {
  const at::Tensor grad_queries = heads.queries.new_empty(heads.queries.sizes());
  const at::Tensor grad_keys = heads.keys.new_zeros(heads.keys.sizes(), at::kFloat);
  const at::Tensor grad_values = heads.values.new_zeros(heads.values.sizes(), at::kFloat);
  for_each_tile(attention, heads, [&](const Tile& tile) {
    const at::Tensor probabilities =
        attention.sinks.defined()
            ? tile.masked_scores().sub_(tile.per_query(saved[kLogSumExp].unsqueeze(2))).exp_()
            : tile.masked_scores().softmax(-1);
    const at::Tensor grad = tile.per_query(grad_output);
    tile.per_key(grad_values).add_(tile.dropped(probabilities).transpose(1, 2).bmm(grad));

    const at::Tensor grad_probabilities =
        tile.dropped(grad.bmm(tile.per_key(heads.values).transpose(1, 2)));
    const at::Tensor grad_scores = tile.scores_backward(
        at::_softmax_backward_data(grad_probabilities, probabilities, -1, at::kFloat));
    tile.store_per_query(grad_queries, grad_scores.bmm(tile.per_key(heads.keys)));
    tile.per_key(grad_keys).add_(grad_scores.transpose(1, 2).bmm(tile.per_query(heads.queries)));
  });
  const at::ScalarType type = heads.keys.scalar_type();
  return {grad_queries, grad_keys.to(type), grad_values.to(type)};
}

}  // namespace

AttentionBackend reference_attention() {
  return {"reference",
          [](const Attention& /*attention*/, const at::Tensor& /*queries*/) { return true; },
          reference_forward, tiled_backward};
}

}  // namespace sluice::kernels
