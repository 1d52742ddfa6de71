// From model.path to a layout with weights to start from. None of it takes the model's memory.
// Each function is collective, and throws the bad input that it finds on all ranks.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/dist/world.h"
#include "src/checkpoint/other_parts.h"
#include "src/nn/decoder.h"
#include "src/runtime/model_origin.h"

namespace sluice::runtime {

struct FoundModel {
  ModelSource source;
  models::Architecture architecture;
  ModelOrigin origin;  // on the first rank
  // The source's weights, if they are a checkpoint that has been verified already.
  std::shared_ptr<const checkpoint::Checkpoint> verified;
};

// Fetches what is not here yet, and reads the model's description.
FoundModel find_model(World& world, const ModelRequest& request);

// What lora.start_from leads to.
struct EarlierAdapter {
  checkpoint::SavedAdapter saved;
  checkpoint::InitialState merged;  // into the base
  std::string checksum;             // of all that it has saved
};

struct LoadedModel : FoundModel {
  nn::DecoderOptions options;
  int64_t seed;  // of random weights, the adapters' included
  std::shared_ptr<const plan::ModelLayout> laid_out;
  checkpoint::InitialState weights;    // model.path's
  checkpoint::OtherParts other_parts;  // on the first rank
  std::optional<EarlierAdapter> start;

  const plan::ModelLayout& layout() const { return *laid_out; }
  // Its weights with new adapters, or with a checkpoint's state in the place of what is trained.
  checkpoint::InitialState initial_state(const Device& device, int threads) const;
  checkpoint::InitialState state_at(
      const std::shared_ptr<const checkpoint::Checkpoint>& checkpoint) const;
  // What loading rounds the base to, unless it has come so.
  std::optional<formats::Packing> quantized_to() const;
  // An InputError unless a LoRA checkpoint's run has done the same.
  void require_same_quantization(const std::filesystem::path& checkpoint) const;
  // Under LoRA. `base_digest` is as from digest_of(), or empty.
  std::optional<checkpoint::AdapterConfig> adapter(const std::string& base_digest = "") const;
  // What is saved with its weights, or with its `adapters` alone. On the first rank.
  FolderContent files(DType dtype, bool adapters = false) const {
    return origin.files(architecture, options.sequence_length,
                        adapters ? std::nullopt : std::optional(dtype));
  }
};

// Opens the weights, and checks that they are the model's.
LoadedModel load_model(World& world, FoundModel found, const nn::DecoderOptions& options,
                       int64_t seed);
// The same model, to be computed in another way.
LoadedModel with_options(World& world, LoadedModel model, const nn::DecoderOptions& options);

// The WeightDigest of model.path's weights in hex, or nothing if they are random. Unless this rank
// has its `part` of that already, it reads them.
std::string digest_of(World& world, const LoadedModel& model,
                      std::optional<uint64_t> part = std::nullopt,
                      const checkpoint::Progress& progress = {});

}  // namespace sluice::runtime
