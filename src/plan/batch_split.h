// How a step's rows are divided: among the ranks, then into micro-batches, and those into sweeps.
// That sets the order of summation, so it can change the result's last bits.
//
// A sequence-parallel group counts as one rank here, but for SweepSize.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "src/plan/layout.h"

namespace sluice::plan {

inline constexpr int kMaxSweep = 4096;

// The most that a rank has in a step.
struct StepSize {
  int64_t rows = 1;
  int64_t tokens = 1;
  int64_t longest = 1;  // of its rows
  int64_t largest = 0;  // of its micro-batches, if train.micro_batch has fixed those; else 0
};

// What the planner knows of the data.
struct StepSizes {
  // For data that is not known, too.
  static StepSizes of_full_rows(const ModelLayout& model, int64_t global_batch, int ranks);

  // With rows of the mean length. Unlike `bounds`, it does not depend on how long the run is.
  StepSize usual;
  // Each is no smaller than the one before. Most steps stay within the first, and all within the
  // last.
  std::vector<StepSize> bounds;
  std::optional<StepSize> evaluation;  // covers each of its batches, which go only forward
  int64_t most_rows = 1;               // that a rank may be given
  bool has_full_rows = true;
  // These three bear only on time.
  double segment_length = 1;  // that the mean token is in
  double trained_share = 1;   // of the tokens
  double busiest_work = 1;    // of any rank in the mean step, as a multiple of that of `usual`
};

// The most that a rank holds in a sweep.
struct SweepSize {
  int micro_batches = 1;
  int64_t micro_tokens = 1;  // in one of them
  int64_t tokens = 1;        // in all

  bool operator==(const SweepSize&) const = default;
  bool covers(std::span<const int64_t> each) const;  // the tokens of each micro-batch
};

// All of these are limits.
struct BatchSplit {
  std::optional<int64_t> micro_batch;  // rows
  int64_t micro_tokens = 1;            // a longer row is a micro-batch by itself
  int sweep = 1;                       // micro-batches
  int sweeps = 1;                      // in a step

  bool operator==(const BatchSplit&) const = default;

  // Cuts a rank's rows, which have these tokens, in their order. Returns the rows in each piece.
  std::vector<int64_t> cut(std::span<const int64_t> row_tokens) const;
  // How many rows of that length make a micro-batch.
  int64_t rows_of(int64_t length) const;
  // Upper bounds, for any step within that size.
  int64_t micro_batches_in(const StepSize& step) const;
  SweepSize sweep_in(const StepSize& step, const ModelLayout& model) const;
};

// Deals out rows so that all ranks have about the same `work`, and none more than `most_rows`.
// Returns each rank's rows, in ascending order. Equal rows are dealt in consecutive runs.
std::vector<std::vector<int64_t>> share_rows(std::span<const double> work, int ranks,
                                             int64_t most_rows);

}  // namespace sluice::plan
