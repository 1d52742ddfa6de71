#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "src/runtime/model_runner.h"

namespace sluice::objectives {

// The reference model's log-probabilities of a dataset's pairs: two numbers for each.
//
// A file in the output keeps them between jobs. It is named by the model and the data, and only
// saves time: whatever it lacks is computed again.
class ReferenceTable {
 public:
  // Reads that file, if there is a sound one. Collective.
  ReferenceTable(runtime::ModelRunner& runner, const data::Dataset& pairs,
                 const std::filesystem::path& output);

  bool has(std::span<const int64_t> rows) const;
  std::vector<double> at(std::span<const int64_t> rows) const;
  void set(std::span<const int64_t> rows, std::span<const double> values);
  void save() const;

 private:
  std::filesystem::path path_;
  std::vector<double> values_;  // positive, which none can be, until they are set
};

}  // namespace sluice::objectives
