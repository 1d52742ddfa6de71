#include "src/data/sources/readers.h"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <string>

#include "sluice/core/error.h"
#include "src/formats/signature.h"

namespace sluice::data {

ByteReader::ByteReader(const std::filesystem::path& path)
    : file_(path, File::Mode::kRead), size_(file_.size()) {}

std::string_view ByteReader::next_block() {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  block_.clear();
  while (block_.empty() && offset_ < size_) {
    std::string raw(std::min(size_ - offset_, kBlockBytes), '\0');
    file_.read(offset_, {raw.data(), std::ssize(raw)});
    const bool is_marked = offset_ == 0 && raw.starts_with(kByteOrderMark);
    offset_ += std::ssize(raw);
    for (const char byte : std::string_view(raw).substr(is_marked ? kByteOrderMark.size() : 0)) {
      if (byte != '\n' || !after_return_) block_.push_back(byte == '\r' ? '\n' : byte);
      after_return_ = byte == '\r';
    }
  }
  return block_;
}

bool ByteReader::next_line(std::string& line) {
  line.clear();
  ++line_number_;
  for (;;) {
    if (unread_.empty()) unread_ = next_block();
    const bool is_last = unread_.empty();
    const size_t end = unread_.find('\n');
    if (std::ssize(line) <= kMaxLineBytes) line += unread_.substr(0, end);
    unread_.remove_prefix(end == std::string_view::npos ? unread_.size() : end + 1);
    if (end == std::string_view::npos && !is_last) continue;
    if (line.find_first_not_of(" \t") != std::string::npos) return true;
    if (is_last) return false;
    line.clear();
    ++line_number_;
  }
}

namespace {

template <class... Parts>
[[noreturn]] void refuse_array(const File& file, const Parts&... what) {
  throw InputError("the array ", file.path(), " ", what...);
}

// The header is a Python dict. Gives what follows `key` there, from `open` up to `close`.
std::string_view header_value(std::string_view header, std::string_view key, char open,
                              char close) {
  const size_t at = header.find(key);
  const size_t start = at == std::string_view::npos ? at : header.find(open, at + key.size());
  if (start == std::string_view::npos) return {};
  return header.substr(start + 1, header.find(close, start + 1) - start - 1);
}

}  // namespace

NumpyReader::NumpyReader(const std::filesystem::path& path, int64_t vocabulary)
    : file_(path, File::Mode::kRead), vocabulary_(vocabulary) {
  constexpr size_t kVersionAt = 6;
  constexpr size_t kLengthAt = 8;
  const std::string head = formats::read_head(file_);
  uint32_t length = 0;
  if (head.size() < kLengthAt + sizeof length) refuse_array(file_, "is cut short");
  const size_t length_bytes = head[kVersionAt] == 1 ? 2 : 4;
  std::memcpy(&length, &head[kLengthAt], length_bytes);
  data_offset_ = narrow<int64_t>(kLengthAt + length_bytes + length);

  const auto header = std::string_view(head).substr(kLengthAt + length_bytes, length);
  if (data_offset_ > file_.size()) refuse_array(file_, "is cut short");
  parse_type(header);
  parse_shape(header);
}

void NumpyReader::parse_type(std::string_view header) {
  const std::string_view type = header_value(header, "'descr':", '\'', '\'');  // such as <u2
  if (type.size() != 3 || (type[1] != 'i' && type[1] != 'u') ||
      std::string_view("1248").find(type[2]) == std::string_view::npos) {
    refuse_array(file_, "has the type '", type.substr(0, 20), "'; expected integers. Save it with ",
                 "astype(numpy.uint32), or give records of different lengths as JSON Lines");
  }
  is_big_endian_ = type[0] == '>';
  is_signed_ = type[1] == 'i';
  width_ = type[2] - '0';
}

void NumpyReader::parse_shape(std::string_view header) {
  const std::string text(header_value(header, "'shape':", '(', ')'));
  std::istringstream numbers(text);
  std::vector<int64_t> shape;
  char comma = 0;
  for (int64_t size = 0; numbers >> size; numbers >> comma) shape.push_back(size);
  if (shape.empty() || shape.size() > 2 || std::ranges::min(shape) < 1) {
    refuse_array(file_, "has the shape (", text, "); expected (tokens,) or (records, tokens)");
  }
  row_length_ = shape.size() == 2 ? shape[1] : 0;
  if (row_length_ > 0 && header.find("'fortran_order': True") != std::string_view::npos) {
    refuse_array(file_, "is in Fortran order. Save numpy.ascontiguousarray() of it");
  }
  const int64_t per_row = std::max<int64_t>(row_length_, 1);
  if (shape[0] > (file_.size() - data_offset_) / width_ / per_row) {
    refuse_array(file_, "is cut short of its shape, (", text, "). Download or copy it again");
  }
  elements_ = shape[0] * per_row;
}

std::vector<int32_t> NumpyReader::read(int64_t first, int64_t count) const {
  std::vector<unsigned char> bytes(count * width_);
  file_.read(offset_of(first), {bytes.data(), std::ssize(bytes)});
  const auto unused_bits = static_cast<unsigned>(64 - (8 * width_));
  std::vector<int32_t> ids(count);
  for (int64_t i = 0; i < count; ++i) {
    uint64_t bits = 0;
    for (int64_t byte = 0; byte < width_; ++byte) {
      bits = (bits << 8U) | bytes[(i * width_) + (is_big_endian_ ? byte : width_ - 1 - byte)];
    }
    const int64_t id = is_signed_ ? static_cast<int64_t>(bits << unused_bits) >> unused_bits
                                  : static_cast<int64_t>(bits);
    if (id < 0 || id >= vocabulary_) {
      const int64_t at = first + i;
      refuse_array(file_, "has ", id, " at [",
                   row_length_ > 0 ? str(at / row_length_, ", ", at % row_length_) : str(at),
                   "]; expected an id in the model's vocabulary, from 0 to ", vocabulary_ - 1);
    }
    ids[i] = static_cast<int32_t>(id);
  }
  return ids;
}

}  // namespace sluice::data
