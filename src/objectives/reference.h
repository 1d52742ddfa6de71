#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "src/objectives/algorithm.h"

namespace sluice::objectives {

// The reference model's log-probabilities for preferences: two numbers for each row of the data.
//
// A reference that never moves is asked about every row before the first step, and so needs no
// memory of its own. Files in the output keep what it said between jobs. They are named by the
// model and the data, and only save time: whatever they lack is computed again. Collective.
class Reference {
 public:
  using Rows = std::vector<int64_t>;
  // Runs the reference model on a batch.
  using Ask = std::function<std::vector<double>(const data::Dataset&, const Rows&)>;

  // `settings` is whatever else decides what `ask` gives.
  Reference(runtime::ModelRunner& runner, const runtime::TrainingData& data,
            const ObjectiveConfig& config, Ask ask, std::string settings = "");

  void prepare(const Algorithm::ResumeContext& context);
  // Zeros, if the loss has no reference.
  std::vector<double> of(const data::Dataset& dataset, const Rows& rows) const;

 private:
  struct Table {
    bool has(const Rows& rows) const;
    void set(const Rows& rows, std::span<const double> found);
    void save() const;

    std::filesystem::path path;
    std::vector<double> values;  // positive, which none can be, until they are set
  };
  // A batch that a table lacks. It is computed as it will be used, which gives the same bits.
  struct Gap {
    const data::Dataset* dataset;
    Rows rows;
  };

  Table open_table(const data::Dataset& dataset, const std::filesystem::path& output) const;
  std::vector<Gap> open_tables(const Algorithm::ResumeContext& context);
  void fill(const std::vector<Gap>& gaps, const Algorithm::ResumeContext& context);

  runtime::ModelRunner& runner_;
  const runtime::TrainingData& data_;
  const ObjectiveConfig& config_;
  Ask ask_;
  std::string settings_;
  std::map<const data::Dataset*, Table> tables_;  // none, if the reference is mixed
};

}  // namespace sluice::objectives
