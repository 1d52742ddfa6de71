// Token files: records of token ids, written as a stream and read through a memory map.
// docs/formats.md gives the layout. It is a released format, which every later version must open.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "sluice/core/file.h"
#include "src/formats/mapped_file.h"

namespace sluice::formats {
namespace token_file {
struct Entry;
}  // namespace token_file

// These numbers are stored: add to them, and never reuse one.
enum class RecordKind : uint8_t {
  kText = 0,      // a document
  kTokens = 1,    // ids as the user gave them
  kLabelled = 2,  // ids, and a label for each
};

// What ties a record to the one before it. These numbers are stored too.
enum class Link : uint8_t {
  kNone = 0,
  kSameRecord = 1,  // both stem from one record of the user's, as the sides of a pair do
  kSameRow = 2,     // likewise, and the user packed them into one row
};

// Where a record came from, for messages.
struct Origin {
  int32_t file = 0;  // position in the list of source files
  int64_t line = 0;  // from 1; 0 for a whole file
};

struct Record {
  RecordKind kind = RecordKind::kText;
  int64_t tokens = 0;  // at least 1
  Origin origin;
  Link link = Link::kNone;
  bool has_attachment = false;
};

// Checks the header and the index when it opens, and ids as it reads them. Thread safe.
class TokenFile {
 public:
  explicit TokenFile(std::filesystem::path path);

  // Reads all of it, and refuses it unless its checksum holds. Version 1 has none.
  void verify() const;

  int64_t records() const { return records_; }
  Record record(int64_t index) const;
  uint64_t digest(int64_t index) const;                  // a hash of its ids and its attachment
  std::string_view attachment(int64_t index) const;      // empty if it has none
  std::string_view dropped() const { return dropped_; }  // what append_dropped() was given
  const std::string& encode_stats() const { return encode_stats_; }  // what finish() was given

  // Both fill `to` from token `first` of record `index` on. Without labels, the ids stand in.
  void read_ids(int64_t index, int64_t first, std::span<int32_t> to) const;
  void read_labels(int64_t index, int64_t first, std::span<int32_t> to) const;

 private:
  int64_t entry_bytes() const;
  token_file::Entry entry(int64_t index) const;
  void check_index() const;
  [[noreturn]] void refuse(const std::string& cause) const;

  std::filesystem::path path_;
  MappedFile map_;
  bool is_version_1_ = false;
  int64_t id_bytes_ = 0;
  int64_t vocabulary_ = 0;
  int64_t records_ = 0;
  int64_t index_offset_ = 0;
  std::string encode_stats_;
  std::string_view dropped_;
};

// Holds a few MiB, however long the records are and however many. The file is private to its
// owner, and not valid until finish() returns.
class TokenFileWriter {
 public:
  struct Extent {
    int64_t bytes = 0;
    uint64_t checksum = 0;
  };
  // What has been written.
  struct Mark {
    Extent data;
    Extent index;
    Extent dropped;
    int64_t record_tokens = 0;  // of the record in progress
  };

  // Every id and label, kUntrained aside, must be below `vocabulary`. Given what an earlier
  // writer's save() returned, it goes on from there, or refuses a file that has changed since.
  TokenFileWriter(const std::filesystem::path& path, int64_t vocabulary,
                  const std::optional<Mark>& from = std::nullopt);
  TokenFileWriter(const TokenFileWriter&) = delete;
  TokenFileWriter& operator=(const TokenFileWriter&) = delete;
  ~TokenFileWriter();

  // Adds to the record in progress.
  void append(std::span<const int32_t> ids);
  // Ends that record. One with no ids is left out. `labels` go with RecordKind::kLabelled, which
  // may also have an `attachment`: what the model needs beside the ids, such as images.
  void end_record(RecordKind kind, Origin origin, std::span<const int32_t> labels = {},
                  Link link = Link::kNone, std::string_view attachment = {});
  // Adds to the list of the records that gave no tokens.
  void append_dropped(std::string_view text);
  // Returns when all so far is on the disk.
  Mark save();
  // Returns when the file is whole and on the disk.
  void finish(std::string_view encode_stats = {});

 private:
  struct State;

  int64_t vocabulary_;
  int64_t id_bytes_;
  std::unique_ptr<State> state_;
  int64_t record_tokens_;
};

}  // namespace sluice::formats
