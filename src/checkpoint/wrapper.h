// A text model may lie within a larger one, beside a vision tower. Sluice trains the former, and
// passes the other parts on as they are.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "src/checkpoint/checksum.h"
#include "src/formats/weight_files.h"

namespace sluice::checkpoint {

// Both lists are empty for a model that is nothing but text.
struct Wrapper {
  // How names begin in transformers' modules, which are Sluice's and PEFT's, and how in its files.
  std::vector<std::pair<std::string, std::string>> renamed;
  std::vector<std::string> other_parts;  // their modules

  std::string stored_name(const std::string& name) const;
  std::string module_name(const std::string& stored) const;
  // What an export calls a stored tensor, if it is one of the other parts'.
  std::optional<std::string> name_in_other_parts(const std::string& stored) const;
};

// It keeps its files open, so a run outlives their removal.
class OtherParts {
 public:
  OtherParts() = default;
  // `folder` is a Hugging Face folder or a checkpoint. Random weights have none.
  OtherParts(Wrapper wrapper, const std::optional<std::filesystem::path>& folder);

  const Wrapper& wrapper() const { return wrapper_; }
  const std::vector<formats::TensorSpec>& tensors() const { return tensors_; }
  int64_t bytes() const;

  void copy_to(const formats::WeightWriter& files, const Progress& progress) const;
  void add_to_checkpoint(const std::filesystem::path& folder, const Progress& progress) const;

 private:
  Wrapper wrapper_;
  std::shared_ptr<const formats::WeightReader> files_;
  std::vector<formats::TensorSpec> tensors_;
  std::vector<std::string> stored_names_;  // of those
};

}  // namespace sluice::checkpoint
