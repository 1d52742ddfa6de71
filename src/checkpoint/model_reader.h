#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "src/checkpoint/file_layout.h"
#include "src/checkpoint/tensor_map.h"
#include "src/formats/quantized_files.h"

namespace sluice::checkpoint {

// A model's tensors in a Hugging Face folder, however those are named, divided and quantized there.
// Weights that are not the model's are an InputError. Thread safe.
class ModelReader {
 public:
  ModelReader(const TensorMap& tensors, const std::filesystem::path& folder,
              const FileLayout& file_layout);

  void read(const std::string& name, int64_t first, Buffer to) const;
  // Those that can also be had as whole blocks.
  const std::map<std::string, formats::PackedTensor>& packed() const { return packed_; }

 private:
  void offer_packed(const plan::NamedTensor& tensor);

  formats::ModelWeights files_;
  std::map<std::string, std::vector<formats::TensorSpec>> parts_;  // of each, in the files
  std::map<std::string, formats::PackedTensor> packed_;
};

// Whether the folder holds a head that is no copy of the tensor `embedding`.
bool has_own_head(const std::filesystem::path& folder, const std::string& embedding,
                  const FileLayout& file_layout);

// An InputError unless `stored` is `shape`. It is null if `folder` has no tensor of that name.
void require_shape(const std::string& name, const std::vector<int64_t>& shape,
                   const std::vector<int64_t>* stored, const std::filesystem::path& folder);

}  // namespace sluice::checkpoint
