#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/file.h"
#include "sluice/core/json.h"
#include "src/checkpoint/adapter_config.h"
#include "src/checkpoint/checksum.h"
#include "src/checkpoint/other_parts.h"
#include "src/checkpoint/staged_folder.h"
#include "src/checkpoint/tensor_map.h"
#include "src/formats/weight_files.h"

namespace sluice::checkpoint {

// Writes a folder that transformers loads, or with an `adapter` one that PEFT loads. It leaves
// nothing behind, unless it has published.
class ModelWriter {
 public:
  ModelWriter(std::vector<formats::TensorSpec> tensors, const std::filesystem::path& folder,
              StagedFolder::IfOccupied if_occupied, const OtherParts& other_parts,
              std::optional<AdapterConfig> adapter = std::nullopt);

  // Takes a tensor's elements from `first` on, as fp32 and in any order. One that would not be
  // finite in the file is an InputError.
  void write(const std::string& name, int64_t first, Buffer from) const;
  // Or takes all tensors, a few MiB at a time.
  void write_all(const TensorReader& read, const Progress& progress = {}) const;
  void sync() const { files_.sync(); }
  // Adds a whole model's other parts, and these small files.
  void publish(const FolderContent& files, const Progress& progress = {}) const;

 private:
  std::vector<formats::TensorSpec> tensors_;
  std::map<std::string, std::vector<formats::TensorSpec>> parts_;  // of each, in the files
  std::optional<AdapterConfig> adapter_;
  OtherParts other_parts_;
  StagedFolder folder_;
  formats::WeightWriter files_;  // closed first: NFS cannot remove an open file
};

}  // namespace sluice::checkpoint
