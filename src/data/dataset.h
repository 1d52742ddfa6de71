#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "sluice/core/numeric.h"

namespace sluice::data {

// At most `sequence_length` input tokens: one or more segments laid end to end, with no padding.
// A segment is a record, or a piece of one. Segments never attend to each other, and each counts
// its positions from 0.
struct Row {
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;                // what follows each token, or kUntrained
  std::vector<int32_t> segment_lengths;        // each at least 1
  std::map<int64_t, std::string> attachments;  // of the segments that have images, by their number

  int64_t trained_tokens() const {
    return std::ssize(targets) - std::ranges::count(targets, kUntrained);
  }
};

// How the rows came about.
struct DatasetCounts {
  int64_t records = 0;  // kept
  int64_t dropped_records = 0;
  int64_t tokens = 0;
  int64_t rows = 0;
  int64_t longest_row = 0;  // in tokens
};

// Rows by number. They depend on the files and settings alone, never on the ranks. Thread safe.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual DatasetCounts counts() const = 0;
  // How many rows each source has. Theirs follow each other.
  virtual std::vector<int64_t> source_rows() const { return {counts().rows}; }
  virtual Row row(int64_t index) const = 0;
  // That row's, without its tokens where those are slow to read.
  virtual std::vector<int32_t> segment_lengths(int64_t index) const {
    return row(index).segment_lengths;
  }
};

// Rows that are made from another dataset's, one for each.
class DerivedRows final : public Dataset {
 public:
  DerivedRows(const Dataset& source, std::function<Row(int64_t index)> make)
      : rows_(source.counts().rows), make_(std::move(make)) {}

  DatasetCounts counts() const override { return {.rows = rows_}; }
  Row row(int64_t index) const override { return make_(index); }

 private:
  int64_t rows_;
  std::function<Row(int64_t)> make_;
};

}  // namespace sluice::data
