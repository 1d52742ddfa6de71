#include "src/nn/embedding.h"

#include "sluice/core/numeric.h"

namespace sluice::nn {
namespace {

// transformers rounds the embedding's scale so, which in bf16 moves it by up to 0.4%.
float rounded_to(DType precision, double value) {
  if (precision == DType::kBf16) return at::BFloat16(static_cast<float>(value));
  if (precision == DType::kFp16) return at::Half(static_cast<float>(value));
  return static_cast<float>(value);
}

}  // namespace

VocabularyMatrix::VocabularyMatrix(const UnitBuilder& builder, const std::string& name,
                                   const EmbeddingSpec& spec) {
  constexpr int64_t kRowMultiple = 64;
  weight = builder.add(builder.unit,
                       {{name, {spec.vocabulary, spec.hidden}, {.deviation = spec.deviation}}},
                       round_up(spec.vocabulary, kRowMultiple));
  trained_rows = TokenRows::add_to(builder, weight);
  units = builder.units();
}

Embedding::Embedding(const UnitBuilder& builder, const EmbeddingSpec& spec)
    : tokens_(builder, builder.prefix + spec.name + ".weight", spec),
      padding_token_(spec.padding_token),
      scale_(rounded_to(builder.options.precision, spec.scale)),
      dropout_(spec.dropout.value_or(0)) {
  if (spec.positions) {
    positions_ = builder.add(builder.unit, {{builder.prefix + spec.positions->name + ".weight",
                                             {spec.positions->count, spec.hidden},
                                             {.deviation = spec.deviation}}});
  }
  const int64_t hidden = builder.bytes(spec.hidden);
  builder.layout.blocks.push_back({.name = "embedding",
                                   .units = builder.units(),
                                   .backward_reads_weights = false,
                                   .forward = {.bytes = 2 * static_cast<double>(hidden)},
                                   .output_bytes_per_token = hidden,
                                   .scratch_bytes_per_token = spec.hidden * size_of(DType::kFp32)});
}

at::Tensor Embedding::forward(const Call& call) const {
  at::Tensor hidden = call.weight(tokens_.weight).index_select(0, call.batch.tokens);
  if (const TokenRows* rows = tokens_.rows_in(call)) rows->replace_embeddings(call, hidden);
  if (scale_ != 1) hidden.mul_(scale_);
  if (positions_) hidden.add_(call.weight(*positions_).index_select(0, call.batch.positions));
  kernels::dropout(hidden, call.batch.dropout("embedding", dropout_));
  return hidden;
}

void Embedding::backward(const Call& call, const at::Tensor& grad_output) const {
  const bool is_frozen = !call.layout.trains(tokens_.weight);
  const bool trains_positions = positions_ && call.layout.trains(*positions_);
  if (is_frozen && !tokens_.trained_rows && !trains_positions) return;
  kernels::dropout(grad_output, call.batch.dropout("embedding", dropout_));
  if (trains_positions) {
    kernels::add_rows(call.gradient(*positions_), call.batch.positions, grad_output);
  }
  if (scale_ != 1) grad_output.mul_(scale_);
  if (padding_token_) {
    grad_output.masked_fill_(call.batch.tokens.eq(*padding_token_).unsqueeze(1), 0);
  }
  if (tokens_.trained_rows) tokens_.trained_rows->embeddings_backward(call, grad_output);
  if (!is_frozen) kernels::add_rows(call.gradient(tokens_.weight), call.batch.tokens, grad_output);
}

}  // namespace sluice::nn
