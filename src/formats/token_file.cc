#include "src/formats/token_file.h"

#include <cstring>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/formats/token_file_layout.h"

namespace sluice::formats {
namespace {

// Element `index` of the array at `offset`. Nothing in the file is aligned.
template <class T>
T load(const MappedFile& map, int64_t offset, int64_t index = 0) {
  T value;
  std::memcpy(&value, &map.bytes()[offset + (index * sizeof(T))], sizeof(T));
  return value;
}

bool has_labels(const token_file::Entry& entry) {
  return entry.kind == static_cast<uint16_t>(RecordKind::kLabelled) ||
         entry.kind == token_file::kWithAttachment;
}

void check_range(const token_file::Entry& entry, int64_t first, int64_t count) {
  check(first >= 0 && count <= entry.tokens - first, count, " tokens from ", first,
        " on overrun a record of ", entry.tokens);
}

}  // namespace

TokenFile::TokenFile(std::filesystem::path path) : path_(std::move(path)), map_(path_) {
  using token_file::kHeaderBytes;
  using token_file::kVersion;
  const int64_t size = std::ssize(map_.bytes());
  if (size < kHeaderBytes) refuse("it is shorter than a header");
  const auto header = load<token_file::Header>(map_, 0);
  if (header.magic != token_file::kMagic) refuse("it does not start like one");
  if (header.version < 1 || header.version > kVersion) {
    refuse(str("it has version ", header.version, ", and this Sluice reads up to ", kVersion));
  }
  is_version_1_ = header.version == 1;
  id_bytes_ = header.id_bytes;
  vocabulary_ = header.vocabulary;
  records_ = header.records;
  index_offset_ = header.index_offset;
  if ((id_bytes_ != 2 && id_bytes_ != 4) || vocabulary_ < 1 ||
      vocabulary_ > token_file::kMaxVocabulary || records_ < 0 || index_offset_ < kHeaderBytes) {
    refuse("its header is damaged");
  }
  if (index_offset_ > size || records_ > (size - index_offset_) / entry_bytes()) {
    refuse("it is truncated");
  }
  std::span rest = map_.bytes().subspan(index_offset_ + (records_ * entry_bytes()));
  const auto take = [&](int64_t bytes) {
    if (bytes < 0 || bytes > std::ssize(rest)) refuse("it is truncated");
    const void* start = std::exchange(rest, rest.subspan(bytes)).data();
    return std::string_view(static_cast<const char*>(start), bytes);
  };
  encode_stats_ = take(header.stats_bytes);
  if (!is_version_1_) dropped_ = take(header.dropped_bytes);
  check_index();
}

int64_t TokenFile::entry_bytes() const {
  return is_version_1_ ? int64_t{offsetof(token_file::Entry, digest)} : token_file::kEntryBytes;
}

token_file::Entry TokenFile::entry(int64_t index) const {
  check(index >= 0 && index < records_, "there is no record ", index, " of ", records_);
  token_file::Entry found{};
  std::memcpy(&found, &map_.bytes()[index_offset_ + (index * entry_bytes())], entry_bytes());
  return found;
}

void TokenFile::check_index() const {
  for (int64_t i = 0; i < records_; ++i) {
    const token_file::Entry each = entry(i);
    if (each.kind > token_file::kWithAttachment ||
        each.link > static_cast<uint16_t>(i == 0 ? Link::kNone : Link::kSameRow)) {
      refuse(str("record ", i, " is of kind ", each.kind, " with link ", each.link,
                 ", which this Sluice does not know"));
    }
    const int64_t token_bytes = id_bytes_ + (has_labels(each) ? token_file::kLabelBytes : 0);
    if (each.offset < token_file::kHeaderBytes || each.tokens < 1 ||
        each.tokens > (index_offset_ - each.offset) / token_bytes) {
      refuse(str("record ", i, " lies outside the data"));
    }
  }
}

void TokenFile::verify() const {
  if (is_version_1_) return;
  const auto header = load<token_file::Header>(map_, 0);
  const std::span body = map_.bytes().subspan(token_file::kHeaderBytes);
  if (header.checksum != token_file::checksum_of(header, XXH3_64bits(body.data(), body.size()))) {
    refuse("it is damaged, as its checksum shows");
  }
}

void TokenFile::refuse(const std::string& cause) const {
  throw InputError("cannot use the token file ", path_, ": ", cause);
}

Record TokenFile::record(int64_t index) const {
  const token_file::Entry found = entry(index);
  return {has_labels(found) ? RecordKind::kLabelled : static_cast<RecordKind>(found.kind),
          found.tokens,
          {found.file, found.line},
          static_cast<Link>(found.link),
          found.kind == token_file::kWithAttachment};
}

std::string_view TokenFile::attachment(int64_t index) const {
  const token_file::Entry found = entry(index);
  if (found.kind != token_file::kWithAttachment) return {};
  const int64_t length_at = found.offset + (found.tokens * (id_bytes_ + token_file::kLabelBytes));
  const int64_t start = length_at + int64_t{sizeof(int64_t)};
  const int64_t bytes = start <= index_offset_ ? load<int64_t>(map_, length_at) : -1;
  if (bytes < 0 || bytes > index_offset_ - start)
    refuse("an attachment is damaged. Delete the file");
  const void* const first = map_.bytes().subspan(start).data();
  return {static_cast<const char*>(first), static_cast<size_t>(bytes)};
}

uint64_t TokenFile::digest(int64_t index) const {
  const token_file::Entry found = entry(index);
  return is_version_1_ ? XXH3_64bits(&map_.bytes()[found.offset], found.tokens * id_bytes_)
                       : found.digest;
}

void TokenFile::read_ids(int64_t index, int64_t first, std::span<int32_t> to) const {
  const token_file::Entry found = entry(index);
  check_range(found, first, std::ssize(to));
  for (int32_t& id : to) {
    id = id_bytes_ == 2 ? load<uint16_t>(map_, found.offset, first)
                        : load<int32_t>(map_, found.offset, first);
    if (id < 0 || id >= vocabulary_) refuse("an id is damaged. Delete the file");
    ++first;
  }
}

void TokenFile::read_labels(int64_t index, int64_t first, std::span<int32_t> to) const {
  const token_file::Entry found = entry(index);
  if (!has_labels(found)) {
    read_ids(index, first, to);
    return;
  }
  check_range(found, first, std::ssize(to));
  for (int32_t& label : to) {
    label = load<int32_t>(map_, found.offset + (found.tokens * id_bytes_), first++);
    if (label != kUntrained && (label < 0 || label >= vocabulary_)) {
      refuse("a label is damaged. Delete the file");
    }
  }
}

}  // namespace sluice::formats
