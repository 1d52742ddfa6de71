// The bytes of a token file, for its reader and its writer. docs/formats.md describes them.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#define XXH_INLINE_ALL  // so that the program needs no library for it
#include <xxhash.h>

namespace sluice::formats::token_file {

inline constexpr std::array kMagic{'S', 'L', 'U', 'I', 'C', 'E', 'T', 'K'};
inline constexpr uint32_t kVersion = 2;
inline constexpr int64_t kLabelBytes = sizeof(int32_t);
inline constexpr int64_t kMaxVocabulary = int64_t{1} << 31U;
// An entry's kind, for a labelled record that its attachment's length and bytes follow.
inline constexpr uint16_t kWithAttachment = 3;

struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t id_bytes;
  int64_t vocabulary;
  int64_t records;
  int64_t index_offset;
  int64_t stats_bytes;
  int64_t dropped_bytes;  // this and the next are not read in version 1
  uint64_t checksum;
};

struct Entry {
  int64_t offset;
  int64_t tokens;
  int64_t line;
  int32_t file;
  uint16_t kind;
  uint16_t link;
  uint64_t digest;  // version 1's entries end before it
};

inline constexpr int64_t kHeaderBytes = 64;
inline constexpr int64_t kEntryBytes = 40;
static_assert(sizeof(Header) == kHeaderBytes && sizeof(Entry) == kEntryBytes);
static_assert(std::endian::native == std::endian::little, "token files are little-endian");

// `body` is the hash of all that follows the header.
inline uint64_t checksum_of(const Header& header, uint64_t body) {
  return XXH3_64bits_withSeed(&header, offsetof(Header, checksum), body);
}

}  // namespace sluice::formats::token_file
