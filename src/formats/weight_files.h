// The weights of a Hugging Face folder: model.safetensors, or several files with an index.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "src/formats/safetensors.h"

namespace sluice::formats {

// Where PEFT keeps an adapter's weights, which it never splits.
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

bool has_model_weights(const std::filesystem::path& folder);

// Thread safe.
class WeightReader {
 public:
  explicit WeightReader(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  std::vector<std::string> names() const;
  const StoredTensor* find(const std::string& name) const;  // null, if there is none
  void read(const std::string& name, int64_t first, Buffer to) const;
  void read_bytes(const std::string& name, int64_t first, Buffer to) const {
    files_[file_of_.at(name)].read_bytes(name, first, to);
  }

 private:
  void open_shards(const std::filesystem::path& index);

  std::filesystem::path folder_;
  std::vector<SafetensorsReader> files_;
  std::map<std::string, size_t> file_of_;
};

// Writes into a folder that exists. Thread safe.
class WeightWriter {
 public:
  static constexpr int64_t kDefaultFileBytes = 5'000'000'000;

  // Starts a new file, in the order given, when one would grow past `max_file_bytes`.
  WeightWriter(const std::filesystem::path& folder, const std::vector<TensorSpec>& tensors,
               int64_t max_file_bytes = kDefaultFileBytes);
  static WeightWriter for_adapter(const std::filesystem::path& folder,
                                  const std::vector<TensorSpec>& tensors);

  void write(const std::string& name, int64_t first, Buffer from) const;
  void sync() const;

 private:
  WeightWriter() = default;
  void add_file(const std::filesystem::path& path, const std::vector<TensorSpec>& tensors);

  std::vector<SafetensorsWriter> files_;
  std::map<std::string, size_t> file_of_;
};

}  // namespace sluice::formats
