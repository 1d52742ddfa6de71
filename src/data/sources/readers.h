// Readers for the files that need no Python.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/core/file.h"
#include "sluice/core/numeric.h"

namespace sluice::data {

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

// A .npy file of token ids: integers of any width, in one dimension or two.
class NumpyReader {
 public:
  NumpyReader(const std::filesystem::path& path, int64_t vocabulary);

  int64_t elements() const { return elements_; }
  int64_t row_length() const { return row_length_; }  // 0 for one dimension
  int64_t offset_of(int64_t element) const { return data_offset_ + (element * width_); }

  // Refuses an id that is outside the vocabulary.
  std::vector<int32_t> read(int64_t first, int64_t count) const;

 private:
  void parse_type(std::string_view header);
  void parse_shape(std::string_view header);

  File file_;
  int64_t vocabulary_;
  int64_t data_offset_ = 0;
  int64_t width_ = 0;  // bytes an element
  bool is_signed_ = false;
  bool is_big_endian_ = false;
  int64_t elements_ = 0;
  int64_t row_length_ = 0;
};

}  // namespace sluice::data
