// What a Hugging Face config.json says about a model. No LibTorch.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/json.h"
#include "src/checkpoint/file_layout.h"
#include "src/formats/model_config.h"
#include "src/nn/spec.h"

namespace sluice::models {

class TransformersModel;

struct Architecture : nn::DecoderSpec {
  // Takes a config, and the rows' length if that is beyond the model's limit.
  using ConfigEdit = std::function<Json(Json config, std::optional<int64_t> longer_rows)>;

  std::string model_type;
  int64_t max_positions = 0;
  bool longer_rows_work = true;  // than max_positions, though the model has not seen any
  checkpoint::FileLayout file_layout;
  std::optional<formats::Packing> packing;  // of its files, if it is quantized
  double router_loss = 0;                   // the weight that its config asks for
  // If its layers are transformers' own. Of the spec, only the vocabulary then says anything.
  std::shared_ptr<const TransformersModel> transformers;
  std::optional<float> transformers_dropout;
  bool takes_images = false;
  // Makes the config that is exported with the weights.
  ConfigEdit config_for_export = [](Json config, std::optional<int64_t> /*longer_rows*/) {
    return config;
  };

  // Sets every dropout that this family has.
  void set_dropout(float probability);
  // What the number of each layer's heads is a multiple of.
  int64_t heads() const;
};

// It reads the layouts of transformers 4 and 5. A model that Sluice would not compute exactly as
// transformers does is an InputError that names the feature.
Architecture architecture_of(const formats::ModelConfig& config);

// The same for a model that runs on transformers' layers, which takes a process with Python.
Architecture transformers_architecture(const formats::ModelConfig& config,
                                       const std::optional<std::filesystem::path>& weights);

// Of the built-in families.
std::vector<std::string> list_model_types();

// The config of a model that trains in a moment, for checking a machine.
Json tiny_model_config();

// With either implementation.
plan::ModelLayout layout_of(const Architecture& model, const nn::DecoderOptions& options);

}  // namespace sluice::models
