// The kinds of Dataset: packed sequences, pairs or prompts, and random tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "sluice/core/random.h"
#include "src/data/dataset.h"
#include "src/data/rows/held_out.h"
#include "src/data/rows/selection.h"
#include "src/data/sources/token_records.h"

namespace sluice::data {

// The rows of a token file. It remembers where a few start, which takes half a byte a row, and
// finds the others from there.
class Rows final : public Dataset {
 public:
  explicit Rows(std::shared_ptr<const Selection> selection);

  DatasetCounts counts() const override { return counts_; }
  std::vector<int64_t> source_rows() const override { return source_rows_; }
  Row row(int64_t index) const override;
  std::vector<int32_t> segment_lengths(int64_t index) const override;

  // Moves a share of the rows to a dataset of their own. Both keep their order.
  HeldOut<Rows> hold_out(double share);

 private:
  struct Waypoint {
    Position start;
    int64_t file_row;  // among all the file's rows
    int64_t row;       // among these
  };

  Rows(std::shared_ptr<const Selection> selection, std::shared_ptr<const RowDivision> division,
       bool is_held);
  std::vector<Segment> own_part(int64_t file_row, const std::vector<Segment>& segments) const;
  std::vector<Segment> segments_of(int64_t index) const;

  std::shared_ptr<const Selection> selection_;
  std::shared_ptr<const RowDivision> division_;  // null: all rows
  bool is_held_;                                 // which side of it
  std::vector<Waypoint> waypoints_;
  DatasetCounts counts_;  // a text that both sides have a part of counts in both
  std::vector<int64_t> source_rows_;
};

// Rows of two segments, from a token file of pairs, prompts or verdicts: see RecordUse.
//
// The packing's length bounds each chat, or a prompt. Truncating keeps the start of a chat, and the
// end of a prompt.
class PairDataset final : public Dataset {
 public:
  explicit PairDataset(std::shared_ptr<const Selection> selection);

  DatasetCounts counts() const override { return counts_; }
  std::vector<int64_t> source_rows() const override { return source_rows_; }
  Row row(int64_t index) const override;
  std::vector<int32_t> segment_lengths(int64_t index) const override;
  // What the model sees of a row.
  std::vector<TokenRecord> sequences(int64_t index) const;

  // As Rows::hold_out().
  HeldOut<PairDataset> hold_out(double share);

 private:
  bool has_pairs() const { return selection_->use() == RecordUse::kPairs; }
  bool has_prompts() const { return selection_->use() == RecordUse::kPrompts; }
  int64_t kept_tokens(int64_t record) const;
  TokenRecord read(int64_t record) const;
  void keep(int64_t first);

  std::shared_ptr<const Selection> selection_;
  std::vector<int64_t> firsts_;  // each row's first record
  DatasetCounts counts_;
  std::vector<int64_t> source_rows_;
};

// A row of PairDataset of prompts.
struct Prompt {
  explicit Prompt(const Row& row);

  std::vector<int32_t> tokens;
  std::string answer;  // empty if the record has none
  std::string record;  // JSON for Python's reward functions, if CorpusContext::keeps_columns
};

// A row of PairDataset of verdicts.
struct JudgedChat {
  explicit JudgedChat(Row row);

  Row chat;
  bool is_good;
};

// Full rows of uniformly drawn tokens, every one of them trained. For benchmarks.
class RandomRows final : public Dataset {
 public:
  struct Shape {
    int64_t rows = 0;
    int64_t sequence_length = 0;
    int64_t vocabulary = 0;
  };

  RandomRows(Shape shape, RandomKey key) : shape_(shape), key_(key) {}

  DatasetCounts counts() const override;
  Row row(int64_t index) const override;
  std::vector<int32_t> segment_lengths(int64_t index) const override;

 private:
  Shape shape_;
  RandomKey key_;
};

}  // namespace sluice::data
