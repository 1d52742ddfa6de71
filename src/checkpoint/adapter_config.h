#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "src/checkpoint/lora_config.h"
#include "src/formats/packing.h"

namespace sluice::checkpoint {

// Ends the name of a tensor that an exported adapter holds a second time.
inline constexpr std::string_view kAdapterAliasEnding = ".default";

// PEFT's adapter_config.json, which Sluice's checkpoints of a LoRA run have too.
struct AdapterConfig {
  static constexpr const char* kFileName = "adapter_config.json";

  // What only a checkpoint records of its base.
  struct BaseIdentity {
    std::string checksum;    // InitialState::checksum()
    int64_t seed = 0;        // of its weights, if they are random
    bool peft_loads = true;  // it is a Hugging Face model, so the adapter is of use alone
    std::string digest;      // its WeightDigest in hex, if that is known
  };

  // PEFT gives some modules an alpha of their own, as it does experts' fused projections.
  struct AlphaPattern {
    std::function<bool(const std::string& module)> matches;
    double alpha = 0;
  };

  // Nothing if `folder` has no such file. An adapter that is not plain LoRA is an InputError.
  static std::optional<AdapterConfig> find(const std::filesystem::path& folder);
  // For a folder that is known to be an adapter's.
  static AdapterConfig read(const std::filesystem::path& folder);
  void write_to(const std::filesystem::path& folder) const;

  double alpha_of(const std::string& module) const;
  AdapterConfig for_peft() const {
    AdapterConfig copy = *this;
    copy.base_identity.reset();
    return copy;
  }

  std::string base;  // a hub name or a path
  LoraConfig lora;
  bool transposed = false;  // the base's matrices are
  bool ties_head = false;   // to the embedding that it has whole
  // The ids of the trained rows, by how their module's name ends. The empty name is the embedding.
  std::map<std::string, std::vector<int64_t>> tokens;
  std::vector<std::string> excluded;  // parts of the base whose projections get no adapters
  // What the run did to the base as it loaded it. These two have files of their own, since PEFT
  // warns of unknown keys.
  std::optional<formats::Packing> base_quantized_to;
  std::string base_changes = "{}";  // JSON: the keys of its config that the run replaced
  std::optional<BaseIdentity> base_identity;
  std::vector<AlphaPattern> alpha_patterns;
};

}  // namespace sluice::checkpoint
