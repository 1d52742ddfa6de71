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

// Where model.path and model.tokenizer lead on this machine.
struct ModelSource {
  // Fetches from the hub what is not here yet. If the path is an adapter's, `base` stands in for
  // the one that it names.
  static ModelSource locate(const std::string& name, const std::optional<std::string>& tokenizer,
                            data::HubFiles files,
                            std::optional<models::Implementation> asked = std::nullopt,
                            std::optional<std::string> base = std::nullopt);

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
  // A quantized model may have some projections in full, and adapters may have changed some. So
  // `options` leave those expanded, unless they demand otherwise. `state` is as from open().
  nn::DecoderOptions packed_as_stored(const models::Architecture& model, nn::DecoderOptions options,
                                      const checkpoint::InitialState& state) const;
  // Whether PEFT can load this as an adapter's base.
  bool is_plain_folder() const;
  bool is_random() const { return !weights && adapters.empty(); }

  std::string name;  // the hub's, or an absolute path
  std::filesystem::path config_json;
  // A Hugging Face folder or a checkpoint; random weights if there is none.
  std::optional<std::filesystem::path> weights;
  std::optional<std::string> tokenizer;         // as in CorpusContext
  std::vector<std::filesystem::path> adapters;  // PEFT's folders or checkpoints, innermost first
  models::Implementation implementation = models::Implementation::kNative;
};

// What model.implementation=auto becomes for a model with that config, perhaps in a checkpoint.
models::Implementation usual_implementation(const std::filesystem::path& config_json);

// Says which weights adapters are merged into, where those of `base` had that `packing` in
// training.
std::string describe_merge(const std::string& base, std::optional<formats::Packing> packing);

// An InputError unless `base` is what the LoRA checkpoint in `folder` was trained on. Without a way
// to get its `digest`, it compares only the starts of the tensors.
void require_base_of(const std::filesystem::path& folder, const checkpoint::InitialState& base,
                     const std::function<std::string()>& digest = {});

// What a saved model takes from the one that it began as. It is held in memory, so that a run
// outlives any change to the files.
struct ModelOrigin {
  // `tokenizer` is as in CorpusContext. The last of `adapters` to have a file of settings gives
  // it.
  static ModelOrigin read(const std::filesystem::path& config_json,
                          const std::optional<std::string>& tokenizer,
                          const std::vector<std::filesystem::path>& adapters = {});

  // All that goes with the weights: configs, tokenizer and chat templates. With no `dtype` it is
  // for adapters, and has no config.json, since transformers would then look there for their base.
  FolderContent files(const models::Architecture& architecture, int64_t trained_length,
                      std::optional<DType> dtype) const;
  // Where the model itself stops generating.
  std::vector<int64_t> end_tokens() const;

  Json config;
  FolderContent settings;  // those of kModelSettingsFiles that it has
  FolderContent tokenizer;
};

}  // namespace sluice::runtime
