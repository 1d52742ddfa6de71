// Safetensors files, read and written by element range so that no tensor is ever held whole.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/buffer.h"
#include "sluice/core/file.h"

namespace sluice::formats {

struct StoredTensor {
  std::string stored_type;     // as the file spells it: "BF16"
  std::optional<DType> dtype;  // nothing, for a type that Sluice does not compute with
  std::vector<int64_t> shape;
  int64_t offset = 0;  // of its first byte in the file
  int64_t bytes = 0;

  int64_t elements() const;
};

// Checks the whole header, of at most 16 MiB, against the file's size when it opens. Thread safe.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  // Fills `to` from element `first` on, converting between floating-point types.
  void read(const std::string& name, int64_t first, Buffer to) const;
  // As they lie in the file, whatever their type.
  void read_bytes(const std::string& name, int64_t first, Buffer to) const;

 private:
  File file_;
  std::map<std::string, StoredTensor> tensors_;
  std::map<std::string, std::string> metadata_;
};

struct TensorSpec {
  std::string name;
  DType dtype = DType::kFp32;
  std::vector<int64_t> shape;

  int64_t bytes() const;
};

// All of a file that comes before its tensors, and where each of those lies.
struct SafetensorsHeader {
  SafetensorsHeader(const std::vector<TensorSpec>& specs,
                    const std::map<std::string, std::string>& metadata);

  std::string bytes;
  std::map<std::string, StoredTensor> tensors;  // those of one type lie in the order given
  int64_t file_bytes = 0;
};

// Writes the header at once, and then takes the content in any order. Thread safe.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, const std::vector<TensorSpec>& tensors,
                    const std::map<std::string, std::string>& metadata);

  // Stores `from` at element `first` on, converting between floating-point types.
  void write(const std::string& name, int64_t first, Buffer from) const;
  void sync() const { file_.sync(); }

 private:
  File file_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace sluice::formats
