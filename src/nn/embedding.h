#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "src/nn/context.h"
#include "src/nn/lora.h"

namespace sluice::nn {

// A [vocabulary, hidden] matrix, with rows of padding so that the head's GEMMs are aligned.
struct VocabularyMatrix {
  VocabularyMatrix(const UnitBuilder& builder, const std::string& name, const EmbeddingSpec& spec);

  // Those that take the place of some of its own in this call, if any.
  const TokenRows* rows_in(const Call& call) const {
    return call.adapters ? trained_rows.get() : nullptr;
  }

  plan::ParameterId weight;
  std::vector<int> units;  // with those of what is trained in its place
  std::shared_ptr<const TokenRows> trained_rows;
};

// The first block: from tokens to hidden states. It saves nothing.
class Embedding {
 public:
  Embedding(const UnitBuilder& builder, const EmbeddingSpec& spec);

  at::Tensor forward(const Call& call) const;
  // It overwrites `grad_output`.
  void backward(const Call& call, const at::Tensor& grad_output) const;

  const VocabularyMatrix& matrix() const { return tokens_; }

 private:
  VocabularyMatrix tokens_;
  std::optional<plan::ParameterId> positions_;
  std::optional<int64_t> padding_token_;
  float scale_;
  float dropout_;
};

}  // namespace sluice::nn
