#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "src/model/parts.h"
#include "src/model/token_rows.h"

namespace sluice {

// A [vocabulary, hidden] matrix, with rows of padding so that the head's GEMMs are aligned.
struct VocabularyMatrix {
  VocabularyMatrix(const UnitBuilder& builder, const std::string& name);

  std::vector<int> units() const;
  // Those that take the place of some of its own in this call, if any.
  const TokenRows* rows_in(const BlockCall& call) const {
    return call.adapters ? trained_rows.get() : nullptr;
  }

  ParameterId weight;
  std::shared_ptr<const TokenRows> trained_rows;
};

// The first block: from tokens to hidden states, with GPT-2's learned positions.
class Embedding final : public Block {
 public:
  explicit Embedding(const UnitBuilder& builder);

  at::Tensor forward(const BlockCall& call, const at::Tensor& input, Stash& stash) override;
  at::Tensor backward(const BlockCall& call, const at::Tensor& grad_output, Stash& stash) override;

  const VocabularyMatrix& table() const { return tokens_; }

 private:
  VocabularyMatrix tokens_;
  std::optional<ParameterId> positions_;
  std::optional<int64_t> padding_token_;
  float dropout_;
};

}  // namespace sluice
