#include "src/model/embedding.h"

#include "sluice/core/numeric.h"

namespace sluice {

VocabularyMatrix::VocabularyMatrix(const UnitBuilder& builder, const std::string& name) {
  constexpr int64_t kRowMultiple = 64;
  const Architecture& model = builder.architecture;
  weight = builder.layout.add_parameter(
      builder.unit,
      {{name, {model.vocabulary, model.hidden}, {.deviation = model.initial_deviation}}},
      round_up(model.vocabulary, kRowMultiple));
  trained_rows = TokenRows::add_to(builder, weight);
}

std::vector<int> VocabularyMatrix::units() const {
  return trained_rows ? std::vector{weight.unit, trained_rows->unit()} : std::vector{weight.unit};
}

Embedding::Embedding(const UnitBuilder& builder)
    : tokens_(builder, builder.prefix + (builder.architecture.family == Family::kGpt2
                                             ? "wte.weight"
                                             : "embed_tokens.weight")),
      padding_token_(builder.architecture.padding_token),
      dropout_(builder.architecture.dropouts.embedding) {
  const Architecture& model = builder.architecture;
  if (!model.rope) {
    positions_ =
        builder.layout.add_parameter(builder.unit, {{builder.prefix + "wpe.weight",
                                                     {model.max_positions, model.hidden},
                                                     {.deviation = model.initial_deviation}}});
  }
  const int64_t hidden = model.hidden * size_of(builder.layout.precision);
  builder.layout.blocks.push_back(
      {.name = "embedding",
       .units = tokens_.units(),
       .backward_reads_weights = false,
       .forward = {.bytes = 2 * static_cast<double>(hidden)},
       .output_bytes_per_token = hidden,
       .scratch_bytes_per_token = model.hidden * size_of(DType::kFp32)});
}

at::Tensor Embedding::forward(const BlockCall& call, const at::Tensor& /*input*/,
                              Stash& /*stash*/) {
  at::Tensor hidden = call.weight(tokens_.weight).index_select(0, call.batch.tokens);
  if (const TokenRows* rows = tokens_.rows_in(call)) rows->replace_embeddings(call, hidden);
  if (positions_) hidden.add_(call.weight(*positions_).index_select(0, call.batch.positions));
  kernels::dropout(hidden, call.batch.dropout("embedding", dropout_));
  return hidden;
}

at::Tensor Embedding::backward(const BlockCall& call, const at::Tensor& grad_output,
                               Stash& /*stash*/) {
  const bool is_frozen = !call.layout.trains(tokens_.weight);
  if (is_frozen && !tokens_.trained_rows) return {};
  kernels::dropout(grad_output, call.batch.dropout("embedding", dropout_));
  if (positions_ && !is_frozen) {
    kernels::add_rows(call.gradient(*positions_), call.batch.positions, grad_output);
  }
  if (padding_token_) {
    grad_output.masked_fill_(call.batch.tokens.eq(*padding_token_).unsqueeze(1), 0);
  }
  if (is_frozen) {
    tokens_.trained_rows->embeddings_backward(call, grad_output);
  } else {
    kernels::add_rows(call.gradient(tokens_.weight), call.batch.tokens, grad_output);
  }
  return {};
}

}  // namespace sluice
