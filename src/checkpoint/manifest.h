// A checkpoint's manifest.json. docs/formats.md specifies the format.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "sluice/core/numeric.h"
#include "src/optim/state.h"

namespace sluice::checkpoint {

// A checkpoint that a later version of Sluice wrote. It is not damaged.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

struct Manifest {
  static constexpr int kVersion = 1;
  static constexpr const char* kFileName = "manifest.json";
  static constexpr int64_t kMaxBytes = 256 * kMiB;

  struct File {
    std::string name;
    int64_t bytes = 0;
    std::string checksum;
  };
  // Elements of one of a file's tensors.
  struct Range {
    int64_t file = 0;
    int64_t first = 0;
    int64_t count = 0;
  };
  struct Parameter {
    std::string unit;
    std::vector<int64_t> shape;
    std::vector<Range> ranges;  // end to end, they are the parameter
  };

  // An InputError unless `text` is whole and consistent. `source` names it in messages.
  static Manifest parse(std::string_view text, const std::string& source);
  std::string to_text() const;

  int64_t step = 0;
  Json run = Json::object();  // the trainer's own record: counters, the scaler, settings
  std::vector<File> files;
  std::map<std::string, Parameter> parameters;
};

// What a rank's file calls its shard of one part of a unit.
std::string shard_name(const std::string& unit, optim::StatePart part);

}  // namespace sluice::checkpoint
