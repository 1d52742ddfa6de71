#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "src/checkpoint/initial_state.h"
#include "src/data/hub.h"
#include "src/model/architecture.h"
#include "src/model/options.h"
#include "src/train/config.h"

namespace sluice {

// Where model.path and model.tokenizer lead on this machine.
struct ModelSource {
  // Fetches from the hub what is not here yet. If the path is an adapter's, `base` stands in for
  // the one that it names.
  static ModelSource locate(const ModelSettings& settings, HubFiles files,
                            std::optional<std::string> base = std::nullopt);

  // For one rank to tell the others.
  std::string serialize() const;
  static ModelSource deserialize(const std::string& text);

  // The weights, with the adapters merged in. Of each checkpoint among them, it verifies one of
  // `shares` parts. `seed` is for random weights.
  InitialState open(const ModelLayout& model, int64_t seed, int share = 0, int shares = 1) const;
  // Whether PEFT can load this as an adapter's base.
  bool is_plain_folder() const;
  bool is_random() const { return !weights && adapters.empty(); }

  std::string name;  // the hub's, or an absolute path
  std::filesystem::path config_json;
  // A Hugging Face folder or a checkpoint; random weights if there is none.
  std::optional<std::filesystem::path> weights;
  std::optional<std::string> tokenizer;         // as in CorpusContext
  std::vector<std::filesystem::path> adapters;  // PEFT's folders or checkpoints, innermost first
};

// An InputError unless `base` is what the LoRA checkpoint in `folder` was trained on. Without a way
// to get its `digest`, it compares only the starts of the tensors.
void require_base_of(const std::filesystem::path& folder, const InitialState& base,
                     const std::function<std::string()>& digest = {});

enum class ExportKind : uint8_t { kModel, kAdapters, kMerged };
constexpr auto enum_names(ExportKind /*tag*/) { return std::array{"model", "adapters", "merged"}; }

// Adapters are merged on request, and where PEFT could not load their base.
ExportKind export_kind(const ModelSource& source, const Config& config);

// The source's architecture, with model.dropout applied. DPO and GRPO compare one pass with
// another, so they have no dropout unless that asks for it.
Architecture architecture_of(const ModelSource& source, const Config& config);

// Checks it against the model's limit. Under `auto` it is the least that the data may make it.
int64_t sequence_length_of(const Architecture& architecture, const Config& config);

// Resolves the precision, and checks that the model and the `ranks` allow the rest.
ModelOptions options_of(const Architecture& architecture, const Config& config, DeviceKind device,
                        int ranks);

}  // namespace sluice
