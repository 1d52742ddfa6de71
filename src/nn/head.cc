#include "src/nn/head.h"

#include <algorithm>
#include <bit>

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "src/checkpoint/tensor_map.h"

namespace sluice::nn {
namespace {

// Each slice reads the whole matrix and adds to its whole gradient, so a GPU needs thousands of
// tokens in one to stay bound by arithmetic.
int64_t slice_tokens_for(DeviceKind device, int64_t vocabulary) {
  const uint64_t logits = device == DeviceKind::kCuda ? 640'000'000 : 8'000'000;
  return static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(logits / vocabulary, 16)));
}

// In place.
at::Tensor divided(const at::Tensor& values, double divisor) {
  return divisor == 1 ? values : values.div_(divisor);
}

}  // namespace

Head::Head(const UnitBuilder& builder, const HeadSpec& spec, const EmbeddingSpec& embedding,
           const VocabularyMatrix& embedded)
    : vocabulary_(embedding.vocabulary),
      norm_(builder, spec.norm),
      matrix_(spec.tied ? embedded : VocabularyMatrix(builder, checkpoint::kHeadName, embedding)),
      slice_tokens_(slice_tokens_for(builder.options.device, vocabulary_)),
      logit_divisor_(spec.logit_divisor),
      soft_cap_(spec.soft_cap) {
  const DecoderOptions& options = builder.options;
  const plan::Parameter& matrix = builder.layout.at(matrix_.weight);
  const int64_t element = size_of(options.precision);
  const int64_t logits = matrix.shape[0] * element;
  const int64_t on_cpu = soft_cap_ > 0 ? 4 : 2;
  const int64_t reference_copies = options.device == DeviceKind::kCpu ? on_cpu : 0;
  plan::BlockLayout block{
      .name = "head",
      .units = builder.units(),
      .forward = {.flops = 2 * static_cast<double>(vocabulary_ * matrix.shape[1]),
                  .bytes = static_cast<double>(logits)},
      .scratch_bytes_per_token = 2 * matrix.shape[1] * element,
      .slice_tokens = slice_tokens_,
      .slice_bytes_per_token =
          logits + (reference_copies * matrix.shape[0] * size_of(DType::kFp32))};
  if (!builder.layout.trains(matrix_.weight)) block.forward.frozen_flops = block.forward.flops;
  if (spec.tied) block.units.insert(block.units.end(), matrix_.units.begin(), matrix_.units.end());
  builder.layout.blocks.push_back(block);
  builder.layout.sampling_bytes =
      kernels::kRowsSampledAtOnce * vocabulary_ * kernels::kSamplingBytesPerLogit;
  builder.layout.logit_bytes = logits;
}

at::Tensor Head::new_logits(const plan::ModelLayout& layout, int64_t rows,
                            at::Device device) const {
  return at::empty({rows, layout.at(matrix_.weight).shape[0]},
                   at::TensorOptions(kernels::scalar_type(layout.precision)).device(device));
}

void Head::compute_logits(const Call& call, const at::Tensor& input,
                          const at::Tensor& logits) const {
  project(call, divided(norm_.forward(call, input), logit_divisor_), logits);
}

at::Tensor Head::sample(const at::Tensor& logits, kernels::Sampling sampling,
                        const at::Tensor& uniform) const {
  sampling.soft_cap = soft_cap_;
  return kernels::sample(logits.slice(1, 0, vocabulary_), sampling, uniform);
}

void Head::project(const Call& call, const at::Tensor& hidden, at::Tensor logits) const {
  at::mm_out(logits, hidden, call.weight(matrix_.weight).t());
  if (const TokenRows* rows = matrix_.rows_in(call)) rows->replace_logits(call, hidden, logits);
}

Head::Result Head::run(const Call& call, const at::Tensor& input, const at::Tensor& weights,
                       double temperature) const {
  const at::Tensor& trained = call.batch.trained;
  if (!trained.defined()) return run_on(call, input, call.batch.targets, weights, temperature);

  const auto picked = [&](const at::Tensor& all) {
    return all.defined() ? all.index_select(0, trained) : all;
  };
  const Result part = trained.numel() > 0 ? run_on(call, picked(input), picked(call.batch.targets),
                                                   picked(weights), temperature)
                                          : Result();
  const auto among_zeros = [&](const at::Tensor& zeros, const at::Tensor& values) {
    return values.defined() ? zeros.index_copy_(0, trained, values) : zeros;
  };
  return {among_zeros(input.new_zeros({input.size(0)}, at::kFloat), part.log_probabilities),
          weights.defined() ? among_zeros(input.new_zeros(input.sizes()), part.grad_input)
                            : at::Tensor(),
          part.hits};
}

Head::Result Head::run_on(const Call& call, const at::Tensor& input, const at::Tensor& targets,
                          const at::Tensor& weights, double temperature) const {
  // What divides the logits divides the hidden states instead, which are far fewer numbers. The
  // temperature comes after the cap, so it divides that too.
  const double divisor = logit_divisor_ * temperature;
  const at::Tensor hidden = divided(norm_.forward(call, input), divisor);
  Result result{input.new_empty({input.size(0)}, at::kFloat)};

  for (int64_t first = 0; first < input.size(0); first += slice_tokens_) {
    const auto slice = [&](const at::Tensor& all) {
      return all.defined() ? all.slice(0, first, first + slice_tokens_) : all;
    };
    at::Tensor rows = slice(hidden);
    const at::Tensor logits = new_logits(call.layout, rows.size(0), call.device);
    project(call, rows, logits);
    const kernels::TargetScores scores = kernels::cross_entropy(
        logits, vocabulary_, slice(targets), slice(weights), soft_cap_ / temperature);
    slice(result.log_probabilities).copy_(scores.log_probabilities);
    result.hits = first == 0 ? scores.hits.sum() : result.hits.add_(scores.hits.sum());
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
  if (weights.defined()) result.grad_input = norm_.backward(call, divided(hidden, divisor), input);
  return result;
}

}  // namespace sluice::nn
