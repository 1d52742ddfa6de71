#include "src/kernels/sampling.h"

#include <limits>

#include <ATen/ops/searchsorted.h>

#include "src/kernels/cuda/launch.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
constexpr double kColdest = 1e-30;  // below it, the temperature or its inverse is no fp32

at::Tensor draw(const at::Tensor& weights, const at::Tensor& uniform) {
  // In fp64, so that the order of the sum does not show and rare tokens keep their share.
  const at::Tensor cumulative = weights.cumsum(1, at::kDouble);
  const at::Tensor point = cumulative.slice(1, -1).mul(uniform.unsqueeze(1));
  return at::searchsorted(cumulative, point, /*out_int32=*/false, /*right=*/true)
      .clamp_max_(weights.size(1) - 1);
}

void rule_out(const at::Tensor& scores, const Sampling& sampling) {
  if (sampling.repeated.defined()) {
    const at::Tensor own = scores.gather(1, sampling.repeated);
    const double penalty = sampling.repetition_penalty;
    scores.scatter_(1, sampling.repeated, own.mul(penalty).where(own.lt(0), own.div(penalty)));
  }
  if (sampling.banned.defined()) {
    const int64_t vocabulary = scores.size(1);
    const at::Tensor mask = scores.new_zeros({scores.size(0), vocabulary + 1}, at::kBool);
    scores.masked_fill_(mask.scatter_(1, sampling.banned, true).slice(1, 0, vocabulary),
                        kImpossible);
  }
  if (sampling.suppressed.defined()) scores.index_fill_(1, sampling.suppressed, kImpossible);
}

at::Tensor choose(const at::Tensor& scores, const Sampling& sampling, const at::Tensor& uniform) {
  if (sampling.temperature < kColdest) return scores.argmax(1);

  // With the largest at zero, an overflow only makes a token impossible.
  scores.sub_(scores.amax(1, /*keepdim=*/true)).div_(sampling.temperature);
  if (sampling.top_k > 0 && sampling.top_k < scores.size(1)) {
    const at::Tensor least = std::get<0>(scores.topk(sampling.top_k, 1)).slice(1, -1);
    scores.masked_fill_(scores.lt(least), kImpossible);
  }
  const auto likely = [&](const at::Tensor& weights) {
    if (sampling.min_p == 0) return weights;
    return weights.masked_fill_(weights.lt(weights.amax(1, /*keepdim=*/true).mul(sampling.min_p)),
                                0);
  };
  if (sampling.top_p >= 1) return draw(likely(scores.softmax(1)), uniform).squeeze(1);

  const auto [sorted, ids] = scores.softmax(1).sort(/*stable=*/true, 1, /*descending=*/true);
  sorted.masked_fill_(sorted.cumsum(1, at::kDouble).sub_(sorted).ge(sampling.top_p), 0);
  return ids.gather(1, draw(likely(sorted), uniform)).squeeze(1);
}

at::Tensor sample_some(const at::Tensor& logits, const Sampling& sampling,
                       const at::Tensor& uniform) {
  const at::Tensor scores = logits.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  if (sampling.soft_cap > 0) scores.div_(sampling.soft_cap).tanh_().mul_(sampling.soft_cap);
  const at::Tensor is_sound = scores.amax(1).lt(-kImpossible);  // a NaN is the greatest
  rule_out(scores, sampling);
  return choose(scores, sampling, uniform).where(is_sound, kNoToken);
}

bool needs_only_temperature(const Sampling& it) {
  const bool cuts_the_tail = it.top_k > 0 || it.top_p < 1 || it.min_p > 0;
  return it.soft_cap == 0 && !it.repeated.defined() && !it.banned.defined() &&
         !it.suppressed.defined() && (it.temperature < kColdest || !cuts_the_tail);
}

}  // namespace

at::Tensor sample(const at::Tensor& logits, const Sampling& sampling, const at::Tensor& uniform) {
  at::Tensor tokens = logits.new_empty({logits.size(0)}, at::kLong);
  if constexpr (cuda::kBuilt) {
    if (logits.is_cuda() && needs_only_temperature(sampling)) {
      const double temperature = sampling.temperature < kColdest ? 0 : sampling.temperature;
      cuda::draw_tokens(buffer_of(logits[0]).dtype, logits.data_ptr(), logits.stride(0),
                        logits.size(1), static_cast<float>(temperature), buffer_of(uniform),
                        buffer_of(tokens));
      return tokens;
    }
  }
  for (int64_t first = 0; first < logits.size(0); first += kRowsSampledAtOnce) {
    const auto slice = [&](const at::Tensor& all) {
      return all.defined() ? all.slice(0, first, first + kRowsSampledAtOnce) : all;
    };
    Sampling part = sampling;
    part.repeated = slice(sampling.repeated);
    part.banned = slice(sampling.banned);
    slice(tokens).copy_(sample_some(slice(logits), part, slice(uniform)));
  }
  return tokens;
}

}  // namespace sluice::kernels
