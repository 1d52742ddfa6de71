#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace sluice::formats {

// A whole file, mapped for reading. Ranks on one node share its pages, and the kernel may drop
// them. It outlives a rename or removal of the file.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  std::span<const std::byte> bytes() const { return {start_.get(), start_.get_deleter().length}; }

 private:
  struct Unmap {
    size_t length;
    void operator()(std::byte* start) const;
  };

  std::unique_ptr<std::byte, Unmap> start_{nullptr, Unmap{0}};
};

}  // namespace sluice::formats
