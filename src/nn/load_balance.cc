#include "src/nn/load_balance.h"

#include <algorithm>
#include <numeric>

#include <ATen/ops/arange.h>
#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/searchsorted.h>

#include "src/kernels/tensor.h"

namespace sluice::nn {

// Counts are whole numbers, so the order in which a GPU adds them does not show.
void LoadBalance::count(const MicroBatch& batch, int layer, const at::Tensor& experts) {
  const at::Tensor& offsets = batch.segments.offsets;
  const at::Tensor counts = offsets.new_zeros({offsets.numel() - 1, rule_.experts}, at::kFloat);
  if (!totals_.defined()) totals_ = offsets.new_zeros({(layers_ * rule_.experts) + 1}, at::kDouble);
  Tally& tally = tallies_[&batch];
  if (!tally.counts.defined()) {
    const int64_t first = batch.group != nullptr ? batch.group->member() * batch.size() : 0;
    tally.record_of_token = at::searchsorted(
        offsets.slice(0, 1), at::arange(first, first + batch.size(), offsets.options()),
        /*out_int32=*/false, /*right=*/true);
    tally.counts = counts.clone();
  }
  const at::Tensor cells = experts.add(tally.record_of_token.unsqueeze(1), rule_.experts).flatten();
  counts.view(-1).index_add_(0, cells, counts.new_ones(cells.sizes()));
  tally.counts.add_(counts);
  totals_.narrow(0, int64_t{layer} * rule_.experts, rule_.experts)
      .add_(counts.narrow(0, 0, batch.records()).sum(0));
}

at::Tensor LoadBalance::slopes_for(const MicroBatch& batch, at::Tensor counts) const {
  if (batch.group != nullptr) {
    counts =
        batch.group->join(counts.flatten()).view({batch.group->size(), -1, rule_.experts}).sum(0);
  }
  const at::Tensor tokens_in_all_layers = counts.sum(1, /*keepdim=*/true).div_(rule_.chosen);
  at::Tensor slopes = counts.div(tokens_in_all_layers.square())
                          .mul_(static_cast<double>(rule_.experts) / static_cast<double>(records_));
  slopes.slice(0, batch.records()).zero_();
  return slopes;
}

// Sigmoid scores become probabilities by their sum.
void LoadBalance::add_gradient(const MicroBatch& batch, const at::Tensor& logits,
                               const at::Tensor& grad_logits) {
  Tally& tally = tallies_.at(&batch);
  if (!tally.slopes.defined()) tally.slopes = slopes_for(batch, tally.counts);
  const bool is_sigmoid = rule_.score == kernels::RoutingRule::Score::kSigmoid;
  const at::Tensor probabilities = (is_sigmoid ? at::log_sigmoid(logits) : logits).softmax(1);
  const at::Tensor slopes = tally.slopes.index_select(0, tally.record_of_token);
  const at::Tensor terms = probabilities.mul(slopes).sum(1, /*keepdim=*/true);
  totals_[-1].add_(terms.sum(at::kDouble));
  if (weight_ == 0) return;
  slopes.sub_(terms).mul_(probabilities);
  grad_logits.add_(is_sigmoid ? slopes.mul_(logits.neg().sigmoid_()) : slopes, weight_);
}

std::vector<double> LoadBalance::totals() const {
  return totals_.defined() ? kernels::download<double>(totals_)
                           : std::vector<double>((layers_ * rule_.experts) + 1);
}

RouterStatistics LoadBalance::statistics(std::span<const double> totals) const {
  RouterStatistics found{.loss = totals.back()};
  double experts = 0;
  for (int64_t layer = 0; layer < layers_; ++layer) {
    const std::span<const double> counts = totals.subspan(layer * rule_.experts, rule_.experts);
    const double even_share = std::reduce(counts.begin(), counts.end()) / rule_.experts;
    if (even_share == 0) continue;  // a dense layer
    found.max_load = std::max(found.max_load, std::ranges::max(counts) / even_share);
    found.idle += static_cast<double>(std::ranges::count(counts, 0.0));
    experts += rule_.experts;
  }
  found.idle /= std::max(experts, 1.0);
  return found;
}

}  // namespace sluice::nn
