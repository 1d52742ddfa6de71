#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "sluice/core/file.h"
#include "sluice/core/numeric.h"

namespace sluice {

// Streams the files that need no Python: ids, and text whose ids are its bytes. Nothing is decoded
// here; python/sluice/_data/text_file.py does that. So that it does not matter which system saved
// the file, a byte-order mark is dropped, and CRLF and CR become LF. Read by blocks or lines, not
// both.
class ByteReader {
 public:
  static constexpr int64_t kBlockBytes = 256 * kKiB;
  static constexpr int64_t kMaxLineBytes = 64 * kMiB;

  explicit ByteReader(const std::filesystem::path& path);

  // Empty at the end of the file. Valid until the next call.
  std::string_view next_block();

  // Stores the next line that is not blank, without its end; false at the end of the file. Of a
  // line over kMaxLineBytes it keeps just enough to show that.
  bool next_line(std::string& line);
  int64_t line_number() const { return line_number_; }  // of that line, from 1

  int64_t bytes_read() const { return offset_; }

 private:
  File file_;
  int64_t size_;
  int64_t offset_ = 0;
  bool after_return_ = false;
  std::string block_;
  std::string_view unread_;  // what next_line() has left of block_
  int64_t line_number_ = 0;
};

}  // namespace sluice
