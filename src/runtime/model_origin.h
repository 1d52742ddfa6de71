#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "src/runtime/model_source.h"

namespace sluice::runtime {

// What a saved model takes from the one that it began as. It is held in memory, so that a run
// outlives any change to the files.
struct ModelOrigin {
  // The last of its adapters to have a file of settings gives it.
  static ModelOrigin of(const ModelSource& source);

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
