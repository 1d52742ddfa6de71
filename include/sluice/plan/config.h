#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/buffer.h"
#include "sluice/core/numeric.h"

namespace sluice {

class Fields;

// What becomes of a saved activation between forward and backward.
enum class StashPolicy : uint8_t { kKeep, kRecompute, kHost, kNvme };
constexpr auto enum_names(StashPolicy /*tag*/) {
  return std::array{"keep", "recompute", "host", "nvme"};
}

// An empty optional stands for "auto".
struct MemoryConfig {
  std::optional<int64_t> device_budget;  // of one device
  std::optional<int64_t> host_budget;    // of one node
  std::vector<std::string> nvme_paths;
  int64_t nvme_block_size = kMiB;
  int64_t nvme_queue_depth = 32;
  std::optional<Tier> weights;
  std::optional<Tier> gradients;
  std::optional<Tier> optimizer;
  std::optional<StashPolicy> activations;

  void declare(Fields& fields);
  void validate() const;
};

}  // namespace sluice
