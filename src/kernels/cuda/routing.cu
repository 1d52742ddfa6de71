// A warp routes each token. Lane c holds its choice c, and while groups compete, group c.
#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {
namespace {

constexpr int kTokensPerBlock = kBlock / kWarp;
static_assert(RoutingRule::kMaxChosen <= kWarp);

__device__ float sum_warp(float value) {
  return reduce_warp(value, [](float a, float b) { return a + b; });
}

__device__ float max_warp(float value) {
  return reduce_warp(value, [](float a, float b) { return fmaxf(a, b); });
}

class Scores {
 public:
  __device__ Scores(const RoutingRule& rule, const float* logits, int lane)
      : is_softmax(rule.score == RoutingRule::Score::kSoftmax), logits_(logits) {
    if (!is_softmax) return;
    for (int e = lane; e < rule.experts; e += kWarp) peak_ = fmaxf(peak_, logits[e]);
    peak_ = max_warp(peak_);
    for (int e = lane; e < rule.experts; e += kWarp) total_ += expf(logits[e] - peak_);
    total_ = sum_warp(total_);
  }

  __device__ float operator[](int e) const {
    return is_softmax ? expf(logits_[e] - peak_) / total_ : 1 / (1 + expf(-logits_[e]));
  }
  // In the order of the scores, with no ties from underflow.
  __device__ float merit(int e) const { return is_softmax ? logits_[e] : (*this)[e]; }

  const bool is_softmax;

 private:
  const float* logits_;
  float peak_ = -INFINITY;
  float total_ = 0;
};

// What the chosen scores are divided by.
__device__ float total_of(const RoutingRule& rule, float score) {
  return rule.normalizes ? sum_warp(score) + 1e-20F : 1;
}

// An expert that is out of the running has a merit of NaN, which loses every comparison.
__device__ void drop_worse_groups(const RoutingRule& rule, float* merits, int lane) {
  const int size = lane < rule.groups ? rule.experts / rule.groups : 0;
  float* own = merits + lane * size;
  float first = -INFINITY;
  float second = -INFINITY;
  for (int i = 0; i < size; ++i) {
    second = fmaxf(second, fminf(first, own[i]));
    first = fmaxf(first, own[i]);
  }
  const float merit = first + second;
  int ahead = 0;
  for (int group = 0; group < rule.groups; ++group) {
    const float other = __shfl_sync(~0U, merit, group);
    ahead += other > merit || (other == merit && group < lane);
  }
  for (int i = 0; i < size && ahead >= rule.chosen_groups; ++i) own[i] = NAN;
}

// A lane looks only at the merits whose index leaves it as the remainder.
__device__ int take_best(const RoutingRule& rule, float* merits, int lane) {
  float own = -INFINITY;
  for (int e = lane; e < rule.experts; e += kWarp) own = fmaxf(own, merits[e]);
  const float best = max_warp(own);
  int first = lane;
  while (first < rule.experts && merits[first] != best) first += kWarp;
  const auto expert = static_cast<int>(-max_warp(static_cast<float>(-first)));
  if (expert == first) merits[expert] = NAN;
  return expert;
}

__global__ void route_kernel(RoutingRule rule, int64_t tokens, const float* logits,
                             const float* bias, int32_t* experts, float* weights) {
  __shared__ float all_merits[kTokensPerBlock][RoutingRule::kMaxExperts];
  const int64_t token = int64_t{blockIdx.x} * kTokensPerBlock + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (token >= tokens) return;
  const Scores scores(rule, logits + token * rule.experts, lane);
  float* merits = all_merits[threadIdx.x / kWarp];
  for (int e = lane; e < rule.experts; e += kWarp) {
    // A step that has overflowed must still choose experts that exist.
    const float merit = scores.merit(e) + (bias != nullptr ? bias[e] : 0);
    merits[e] = isnan(merit) ? INFINITY : merit;
  }
  if (rule.groups > 1) {
    __syncwarp();
    drop_worse_groups(rule, merits, lane);
    __syncwarp();
  }

  int expert = 0;
  for (int choice = 0; choice < rule.chosen; ++choice) {
    const int best = take_best(rule, merits, lane);
    if (choice == lane) expert = best;
  }
  const float score = lane < rule.chosen ? scores[expert] : 0;
  const float total = total_of(rule, score);
  if (lane >= rule.chosen) return;
  experts[token * rule.chosen + lane] = expert;
  weights[token * rule.chosen + lane] = score / total * rule.scale;
}

__global__ void route_backward_kernel(RoutingRule rule, int64_t tokens, const float* logits,
                                      const int32_t* experts, const float* grad_weights,
                                      float* grad_logits) {
  const int64_t token = int64_t{blockIdx.x} * kTokensPerBlock + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (token >= tokens) return;
  const Scores scores(rule, logits + token * rule.experts, lane);
  const bool has_choice = lane < rule.chosen;
  const int expert = has_choice ? experts[token * rule.chosen + lane] : 0;
  const float score = has_choice ? scores[expert] : 0;
  float grad = has_choice ? grad_weights[token * rule.chosen + lane] * rule.scale : 0;
  const float total = total_of(rule, score);
  if (rule.normalizes) grad = (grad - sum_warp(grad * score) / total) / total;

  const float shared = scores.is_softmax ? sum_warp(grad * score) : 0;
  float* row = grad_logits + token * rule.experts;
  for (int e = lane; e < rule.experts; e += kWarp) row[e] = -shared * scores[e];
  __syncwarp();
  if (has_choice) row[expert] = score * (scores.is_softmax ? grad - shared : grad * (1 - score));
}

unsigned blocks_for(int64_t tokens) { return narrow<unsigned>(ceil_div(tokens, kTokensPerBlock)); }

}  // namespace

void route(const RoutingRule& rule, Buffer logits, Buffer bias, Buffer experts, Buffer weights) {
  const int64_t tokens = logits.elements / rule.experts;
  route_kernel<<<blocks_for(tokens), kBlock, 0, current_stream()>>>(
      rule, tokens, logits.as<float>(), bias.as<float>(), experts.as<int32_t>(),
      weights.as<float>());
  check_launch("routing");
}

void route_backward(const RoutingRule& rule, Buffer logits, Buffer experts, Buffer grad_weights,
                    Buffer grad_logits) {
  const int64_t tokens = logits.elements / rule.experts;
  route_backward_kernel<<<blocks_for(tokens), kBlock, 0, current_stream()>>>(
      rule, tokens, logits.as<float>(), experts.as<int32_t>(), grad_weights.as<float>(),
      grad_logits.as<float>());
  check_launch("routing backward");
}

}  // namespace sluice::kernels::cuda
