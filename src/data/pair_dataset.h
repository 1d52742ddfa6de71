#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "src/data/dataset.h"
#include "src/data/held_out.h"
#include "src/data/selection.h"
#include "src/data/token_records.h"

namespace sluice {

// Rows of two segments, from a token file of pairs or of prompts: see RecordUse.
//
// The packing's length bounds each side of a pair, or a prompt. Truncating keeps the start of a
// pair, and the end of a prompt.
class PairDataset final : public Dataset {
 public:
  explicit PairDataset(std::shared_ptr<const Selection> selection);

  DatasetCounts counts() const override { return counts_; }
  Row row(int64_t index) const override;
  // What the model sees of a row.
  std::vector<TokenRecord> sequences(int64_t index) const;

  // As Rows::hold_out().
  HeldOut<PairDataset> hold_out(double share);

 private:
  bool has_pairs() const { return selection_->use() == RecordUse::kPairs; }
  int64_t kept_tokens(int64_t record) const;
  TokenRecord read(int64_t record) const;
  void keep(int64_t first);

  std::shared_ptr<const Selection> selection_;
  std::vector<int64_t> firsts_;  // each row's first record
  DatasetCounts counts_;
};

// A row of PairDataset of prompts.
struct Prompt {
  explicit Prompt(const Row& row);

  std::vector<int32_t> tokens;
  std::string answer;  // empty if the record has none
};

}  // namespace sluice
