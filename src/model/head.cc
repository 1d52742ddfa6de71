#include "src/model/head.h"

#include <algorithm>
#include <bit>

#include <ATen/ops/mm.h>

namespace sluice {
namespace {

constexpr int64_t kRowsSampledAtOnce = 64;
// Scores, probabilities, and for top_p their sorted copies, order and sums.
constexpr int64_t kSamplingBytesPerLogit = 56;

// Each slice reads the whole matrix and adds to its whole gradient, so a GPU needs thousands of
// tokens in one to stay bound by arithmetic.
int64_t slice_tokens_for(DeviceKind device, int64_t vocabulary) {
  const uint64_t logits = device == DeviceKind::kCuda ? 640'000'000 : 8'000'000;
  return static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(logits / vocabulary, 16)));
}

}  // namespace

Head::Head(const UnitBuilder& builder, const ModelOptions& options,
           const std::optional<VocabularyMatrix>& tied)
    : vocabulary_(builder.architecture.vocabulary),
      norm_(builder, builder.architecture.family == Family::kGpt2 ? "ln_f" : "norm",
            builder.architecture.hidden),
      matrix_(tied ? *tied : VocabularyMatrix(builder, "lm_head.weight")),
      slice_tokens_(slice_tokens_for(options.device, vocabulary_)) {
  const Parameter& matrix = builder.layout.at(matrix_.weight);
  const int64_t element = size_of(options.precision);
  const int64_t logits = matrix.shape[0] * element;
  const int64_t reference_copies = options.device == DeviceKind::kCpu ? 2 : 0;
  BlockLayout block{.name = "head",
                    .units = {builder.unit},
                    .forward = {.flops = 2 * static_cast<double>(vocabulary_ * matrix.shape[1]),
                                .bytes = static_cast<double>(logits)},
                    .scratch_bytes_per_token = matrix.shape[1] * element,
                    .slice_tokens = slice_tokens_,
                    .slice_bytes_per_token =
                        logits + (reference_copies * matrix.shape[0] * size_of(DType::kFp32))};
  if (!builder.layout.trains(matrix_.weight)) block.forward.frozen_flops = block.forward.flops;
  for (const int unit : matrix_.units()) {
    if (unit != builder.unit) block.units.push_back(unit);
  }
  builder.layout.blocks.push_back(block);
  builder.layout.sampling_bytes = kRowsSampledAtOnce * vocabulary_ * kSamplingBytesPerLogit;
}

at::Tensor Head::log_probabilities(const BlockCall& call, const at::Tensor& input,
                                   double temperature) const {
  return run(call, input, {}, temperature).log_probabilities;
}

Head::Result Head::backward(const BlockCall& call, const at::Tensor& input,
                            const at::Tensor& weights, double temperature) const {
  return run(call, input, weights, temperature);
}

at::Tensor Head::sample(const BlockCall& call, const at::Tensor& input,
                        const kernels::Sampling& sampling, const at::Tensor& uniform) const {
  const at::Tensor hidden = norm_.forward(call, input);
  at::Tensor tokens = input.new_empty({input.size(0)}, at::kLong);
  for (int64_t first = 0; first < input.size(0); first += kRowsSampledAtOnce) {
    const auto slice = [&](const at::Tensor& all) {
      return all.slice(0, first, first + kRowsSampledAtOnce);
    };
    const at::Tensor logits = logits_of(call, slice(hidden)).slice(1, 0, vocabulary_);
    slice(tokens).copy_(kernels::sample(
        logits, sampling.for_rows(first, first + kRowsSampledAtOnce), slice(uniform)));
  }
  return tokens;
}

at::Tensor Head::logits_of(const BlockCall& call, const at::Tensor& hidden) const {
  at::Tensor logits = hidden.mm(call.weight(matrix_.weight).t());
  if (const TokenRows* rows = matrix_.rows_in(call)) rows->replace_logits(call, hidden, logits);
  return logits;
}

Head::Result Head::run(const BlockCall& call, const at::Tensor& input, const at::Tensor& weights,
                       double temperature) const {
  // The temperature divides the hidden states instead, which are far fewer numbers.
  const auto temper = [temperature](const at::Tensor& values) {
    return temperature == 1 ? values : values.div_(temperature);
  };
  const at::Tensor hidden = temper(norm_.forward(call, input));
  Result result{input.new_empty({input.size(0)}, at::kFloat)};

  for (int64_t first = 0; first < input.size(0); first += slice_tokens_) {
    const auto slice = [&](const at::Tensor& all) {
      return all.defined() ? all.slice(0, first, first + slice_tokens_) : all;
    };
    at::Tensor rows = slice(hidden);
    const at::Tensor logits = logits_of(call, rows);
    slice(result.log_probabilities)
        .copy_(
            kernels::cross_entropy(logits, vocabulary_, slice(call.batch.targets), slice(weights)));
    if (weights.defined()) {
      // The logits now hold their gradient, and the rows are replaced by theirs.
      if (call.layout.trains(matrix_.weight))
        kernels::add_product(call.gradient(matrix_.weight), logits.t(), rows);
      const TokenRows* trained = matrix_.rows_in(call);
      const at::Tensor more =
          trained != nullptr ? trained->logits_backward(call, rows, logits) : at::Tensor();
      at::mm_out(rows, logits, call.weight(matrix_.weight));
      if (more.defined()) rows.add_(more);
    }
  }
  if (weights.defined()) result.grad_input = norm_.backward(call, temper(hidden), input);
  return result;
}

}  // namespace sluice
