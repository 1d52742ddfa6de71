#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/file.h"
#include "sluice/core/json.h"
#include "src/checkpoint/adapter_config.h"
#include "src/checkpoint/checksum.h"
#include "src/checkpoint/staged_folder.h"
#include "src/checkpoint/tensor_map.h"
#include "src/formats/weight_files.h"

namespace sluice {

// What a saved model takes from the one that it began as. It is held in memory, so that a run
// outlives any change to the files.
struct ModelOrigin {
  // `tokenizer` is as in CorpusContext. The last of `adapters` to have a generation config gives
  // it.
  static ModelOrigin read(const std::filesystem::path& config_json,
                          const std::optional<std::string>& tokenizer,
                          const std::vector<std::filesystem::path>& adapters = {});

  // Writes all that goes with the weights: configs, tokenizer and chat templates.
  void copy_to(const std::filesystem::path& folder, DType dtype) const;
  // The same without config.json.
  void copy_tokenizer_to(const std::filesystem::path& folder) const;

  Json config;
  FolderContent generation;
  FolderContent tokenizer;
  std::optional<int64_t> longer_rows;  // their length, if that is beyond the model's own limit
};

// Writes a folder that transformers loads, or with an `adapter` one that PEFT loads. It leaves
// nothing behind, unless it has published.
class ModelWriter {
 public:
  ModelWriter(std::vector<TensorSpec> tensors, const std::filesystem::path& folder,
              StagedFolder::IfOccupied if_occupied,
              std::optional<AdapterConfig> adapter = std::nullopt);

  // Takes a tensor's elements from `first` on, as fp32 and in any order. One that would not be
  // finite in the file is an InputError.
  void write(const std::string& name, int64_t first, Buffer from) const;
  // Or takes all tensors, a few MiB at a time.
  void write_all(const TensorReader& read, const Progress& progress = {}) const;
  void sync() const { files_.sync(); }
  void publish(const ModelOrigin& origin) const;

 private:
  std::vector<TensorSpec> tensors_;
  std::optional<AdapterConfig> adapter_;
  StagedFolder folder_;
  WeightWriter files_;  // closed first: NFS cannot remove an open file
};

}  // namespace sluice
