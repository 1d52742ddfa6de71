#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/recent.h"
#include "src/checkpoint/adapter_config.h"
#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/file_layout.h"
#include "src/checkpoint/tensor_map.h"

namespace sluice::checkpoint {

// The name of the base's tensor that one of an adapter's changes or replaces.
std::string adapted_tensor(const std::string& saved);

// An adapter as it was saved. Its tensors have the names that PEFT gives them today.
struct SavedAdapter {
  static SavedAdapter in_folder(const std::filesystem::path& folder, const FileLayout& file_layout);
  static SavedAdapter in_checkpoint(const std::shared_ptr<const Checkpoint>& checkpoint);

  std::filesystem::path folder;
  std::map<std::string, std::vector<int64_t>> shapes;
  TensorReader read;
  AdapterConfig config;
};

// A trained LoRA adapter, to be merged into a base model as that is read. It holds no weights
// itself. One that does not fit the base is an InputError. Thread safe.
class Adapter {
 public:
  Adapter(const TensorMap& base, const SavedAdapter& adapter);

  bool changes(const std::string& tensor) const { return changes_.contains(tensor); }
  // fp32 `values` are the base tensor's, from element `first` on. An element's result does not
  // depend on the piece that it comes in.
  void merge_into(const plan::NamedTensor& tensor, int64_t first, Buffer values) const;

 private:
  // The names of the saved tensors that bear on one of the base's.
  struct Change {
    std::string replacement;
    std::string down;
    std::string up;
    int64_t rank = 0;
    double alpha = 0;
    std::string token_rows;
    std::vector<int64_t> tokens;  // whose rows those are
  };

  std::string subject_of(const TensorMap& base, const std::string& saved) const;
  // Likewise, within the matrix of one expert. A tensor of two dimensions is a single one.
  void add_product(const plan::NamedTensor& tensor, const Change& change, int64_t expert,
                   int64_t first, Buffer values) const;
  void replace_token_rows(const Change& change, int64_t width, int64_t first, Buffer values) const;
  std::vector<float> read_matrix(const std::string& name, int64_t first, int64_t count) const;

  AdapterConfig config_;
  TensorReader read_;
  std::map<std::string, Change> changes_;
  // Every piece of a transposed tensor needs some columns of all of `up`.
  std::shared_ptr<Recent<std::string, std::vector<float>>> transposed_ups_ =
      std::make_shared<Recent<std::string, std::vector<float>>>(3);
};

}  // namespace sluice::checkpoint
