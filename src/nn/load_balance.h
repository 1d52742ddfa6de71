#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "src/kernels/kinds.h"
#include "src/nn/micro_batch.h"

namespace sluice::nn {

// How evenly a step's tokens went to the experts.
struct RouterStatistics {
  double loss = 0;      // before its weight
  double max_load = 0;  // of any layer's busiest expert, as a multiple of an even share
  double idle = 0;      // the share of the experts that got no token
};

// The experts' load in one step, and the loss that evens it out.
//
// A record's loss is transformers' for that record alone: the number of experts, times the sum over
// them of how often each is chosen times its mean probability. Both are means over the record's
// tokens in all layers. The step's loss is the mean over its records, so no batch split changes it.
class LoadBalance {
 public:
  // `records` are those of all ranks. The loss's gradient is multiplied by `weight`.
  LoadBalance(const kernels::RoutingRule& rule, int64_t layers, int64_t records, double weight)
      : rule_(rule), layers_(layers), records_(records), weight_(weight) {}

  // All of a micro-batch's layers count before the first takes its gradient. Neither waits for the
  // device. A sequence-parallel group makes these calls together.
  void count(const MicroBatch& batch, int layer, const at::Tensor& experts);
  void add_gradient(const MicroBatch& batch, const at::Tensor& logits,
                    const at::Tensor& grad_logits);

  // This rank's part of what statistics() takes, once that is summed over the ranks.
  std::vector<double> totals() const;
  RouterStatistics statistics(std::span<const double> totals) const;

 private:
  struct Tally {
    at::Tensor record_of_token;
    at::Tensor counts;  // [records, experts]
    at::Tensor slopes;  // likewise: of the loss, by a token's probabilities
  };

  at::Tensor slopes_for(const MicroBatch& batch, at::Tensor counts) const;

  kernels::RoutingRule rule_;
  int64_t layers_;
  int64_t records_;
  double weight_;
  std::map<const MicroBatch*, Tally> tallies_;
  at::Tensor totals_;  // fp64: each layer's counts, and then the loss
};

}  // namespace sluice::nn
