#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "src/checkpoint/initial_state.h"
#include "src/data/hub.h"
#include "src/models/architecture.h"
#include "src/models/implementation.h"

namespace sluice::runtime {

// The settings that say which model is meant.
struct ModelRequest {
  std::optional<std::string> path;  // by default the base of `start_from`
  std::optional<std::string> tokenizer;
  std::optional<models::Implementation> implementation;
  std::optional<std::string> start_from;
  std::string config = "{}";  // JSON
  std::vector<std::string> add_tokens;
  std::optional<std::string> cache;  // for the tokenizer that has those
  std::optional<std::string> base;   // stands in for the one that an adapter at `path` names
};

// Where those lead on this machine.
struct ModelSource {
  // Fetches from the hub what is not here yet.
  static ModelSource locate(const ModelRequest& request, data::HubFiles files);
  // With no weights. It may be the config in a checkpoint.
  static ModelSource of_config(const std::filesystem::path& config_json);

  // For one rank to tell the others.
  std::string serialize() const;
  static ModelSource deserialize(const std::string& text);

  models::Architecture architecture() const;
  models::Architecture described() const;  // by its config alone, so the weights need not be here
  // The weights, with the adapters merged in. Of each checkpoint among them, it verifies one of
  // `shares` parts. `seed` is for random weights.
  checkpoint::InitialState open(const plan::ModelLayout& model,
                                const models::Architecture& architecture, int64_t seed,
                                int share = 0, int shares = 1) const;
  // The model that a run with lora.start_from begins as.
  ModelSource with_start_merged() const;
  // A quantized model may have some projections in full, and adapters may have changed some. So
  // `options` leave those expanded, unless they demand otherwise. `state` is as from open().
  nn::DecoderOptions packed_as_stored(const models::Architecture& model, nn::DecoderOptions options,
                                      const checkpoint::InitialState& state) const;
  // Whether PEFT can load this as an adapter's base.
  bool is_plain_folder() const;
  bool is_random() const { return !weights && adapters.empty(); }

  std::string name;  // the hub's, or an absolute path
  std::filesystem::path config_json;
  Json stored_config;  // that file's content
  Json config;         // with what the adapters and the request change
  // A Hugging Face folder or a checkpoint; random weights if there is none.
  std::optional<std::filesystem::path> weights;
  std::optional<std::string> tokenizer;         // as in CorpusContext
  std::vector<std::filesystem::path> adapters;  // PEFT's folders or checkpoints, innermost first
  std::optional<std::filesystem::path> start;   // likewise, for lora.start_from
  std::vector<int64_t> added_tokens;            // the ids of model.add_tokens
  models::Implementation implementation = models::Implementation::kNative;
};

// Its tensors, from PEFT's folder or from a checkpoint, of which it verifies one of `shares` parts.
checkpoint::SavedAdapter open_adapter(const std::filesystem::path& folder,
                                      const checkpoint::FileLayout& file_layout, int share = 0,
                                      int shares = 1);

// Says which weights adapters are merged into, where those of `base` had that `packing` in
// training.
std::string describe_merge(const std::string& base, std::optional<formats::Packing> packing);

// An InputError unless `base` is what the LoRA checkpoint in `folder` was trained on. Without a way
// to get its `digest`, it compares only the starts of the tensors.
void require_base_of(const std::filesystem::path& folder, const checkpoint::InitialState& base,
                     const std::function<std::string()>& digest = {});

}  // namespace sluice::runtime
