// A text model may lie within a larger one, beside a vision tower. Sluice trains the former, and
// passes the other parts on as they are.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/checkpoint/checksum.h"
#include "src/checkpoint/file_layout.h"
#include "src/formats/quantized_files.h"

namespace sluice::checkpoint {

// It keeps its files open, so a run outlives their removal.
class OtherParts {
 public:
  OtherParts() = default;
  // `folder` is a Hugging Face folder or a checkpoint. Random weights have none.
  OtherParts(FileLayout file_layout, const std::optional<std::filesystem::path>& folder);

  const FileLayout& file_layout() const { return file_layout_; }
  const std::vector<formats::TensorSpec>& tensors() const { return tensors_; }
  int64_t bytes() const;

  void copy_to(const formats::WeightWriter& files, const Progress& progress) const;
  void add_to_checkpoint(const std::filesystem::path& folder, const Progress& progress) const;

 private:
  FileLayout file_layout_;
  std::shared_ptr<const formats::ModelWeights> files_;
  std::vector<formats::TensorSpec> tensors_;
  std::vector<std::string> stored_names_;  // of those
};

}  // namespace sluice::checkpoint
