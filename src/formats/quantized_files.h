// Quantized tensors as they are published, where each is several tensors of the files:
//
//   NF4     NAME, NAME.absmax, NAME.quant_state.bitsandbytes__nf4, and more under NAME.
//   FP8     NAME and NAME_scale_inv
//   MXFP4   NAME_blocks and NAME_scales
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/formats/packed_tensor.h"
#include "src/formats/weight_files.h"

namespace sluice::formats {

// A Hugging Face folder's weights, in which a quantized tensor is one tensor. Thread safe.
class ModelWeights {
 public:
  // Parts that do not fit together are an InputError.
  explicit ModelWeights(const std::filesystem::path& folder);
  ModelWeights(const ModelWeights&) = delete;
  ModelWeights& operator=(const ModelWeights&) = delete;

  std::vector<std::string> names() const;
  // Null if there is none. A quantized one counts as bf16.
  const StoredTensor* find(const std::string& name) const;
  // Null unless it is quantized. It reads from this object.
  const PackedTensor* find_packed(const std::string& name) const;
  void read(const std::string& name, int64_t first, Buffer to) const;

 private:
  WeightReader files_;
  std::map<std::string, StoredTensor> tensors_;
  std::map<std::string, PackedTensor> packed_;
  Expander expander_;
};

}  // namespace sluice::formats
