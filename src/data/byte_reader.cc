#include "src/data/byte_reader.h"

#include <algorithm>

namespace sluice {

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

}  // namespace sluice
