// Which records of a token file are used, and how they are laid into rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "src/data/config.h"
#include "src/formats/token_file.h"

namespace sluice::data {

struct Position {
  int64_t record = 0;
  int64_t token = 0;
};

struct Segment {
  Position start;
  int64_t tokens = 0;
  bool ends_record = false;  // so its last token has no target
};

// How records are cut into segments, and segments laid into rows. Both keep the order of the
// file, so a row follows from the place where it starts, and nothing more need be stored.
struct Packing {
  int64_t sequence_length = 0;
  Overlong overlong = Overlong::kAuto;
  std::optional<bool> pack;  // nothing: plain text only
  // The first file of each source but the first. No row has records of two.
  std::vector<int32_t> source_starts;

  size_t sources() const { return source_starts.size() + 1; }
  size_t source_of(const formats::Record& record) const {
    return std::ranges::upper_bound(source_starts, record.origin.file) - source_starts.begin();
  }
  bool is_overlong(const formats::Record& record) const { return record.tokens > sequence_length; }
  int64_t kept_tokens(const formats::Record& record) const {
    return is_overlong(record) && overlong == Overlong::kTruncate ? sequence_length : record.tokens;
  }

  // The segments of the row that starts at `at`, which moves on to the next row's start.
  // There are none at the end of the file.
  std::vector<Segment> next_row(const formats::TokenFile& file,
                                const std::vector<bool>& is_included, Position& at) const;
};

// The records of a token file that stem from one of the user's. They are counted, dropped and held
// out together.
struct Group {
  static Group around(const formats::TokenFile& file, int64_t record);

  // Equal for groups with equal ids.
  uint64_t digest(const formats::TokenFile& file) const;

  int64_t first = 0;
  int64_t end = 0;
};

template <class Visit>
void for_each_group(const formats::TokenFile& file, const Visit& visit) {
  for (Group group; group.end < file.records();) {
    group = Group::around(file, group.end);
    visit(group);
  }
}

// A group that has tokens, and is left out nonetheless.
struct Drop {
  enum class Cause : uint8_t { kOverlong, kCutToNothing, kHeldOut };

  int64_t record = 0;  // its first
  Cause cause = Cause::kOverlong;
};

// Which records of a token file go into rows.
class Selection {
 public:
  // The groups that are longer than a row, and are not simply split.
  struct Overlongs {
    int64_t count = 0;
    int64_t longest = 0;
    formats::Origin first;
  };

  // Leaves out the copies of what `held_out` holds, if that is given.
  Selection(std::shared_ptr<const formats::TokenFile> file, Packing packing, RecordUse use,
            const formats::TokenFile* held_out = nullptr);

  const formats::TokenFile& file() const { return *file_; }
  const Packing& packing() const { return packing_; }
  RecordUse use() const { return use_; }

  size_t source_of(int64_t record) const { return packing_.source_of(file_->record(record)); }
  bool includes(int64_t record) const { return is_included_[record]; }
  bool opens_group(int64_t record) const;  // as the first of its records that is included
  std::vector<Segment> next_row(Position& at) const {
    return packing_.next_row(*file_, is_included_, at);
  }

  // Gives each row's number and segments.
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    Position at;
    int64_t row = 0;
    for (auto segments = next_row(at); !segments.empty(); segments = next_row(at)) {
      visit(row++, segments);
    }
  }

  const std::vector<Drop>& drops() const { return drops_; }
  const Overlongs& overlongs() const { return overlongs_; }
  // Both count the user's records, with those that never reached the token file.
  int64_t records() const { return groups_ + unread_; }
  int64_t dropped_records() const { return std::ssize(drops_) + unread_; }

 private:
  void select(Group group);
  int64_t overlong_tokens(Group group) const;
  bool trains_once_cut(int64_t record) const;
  bool differs_once_cut(Group pair) const;
  void drop(Group group, Drop::Cause cause);

  std::shared_ptr<const formats::TokenFile> file_;
  Packing packing_;
  RecordUse use_;
  std::vector<bool> is_included_;
  std::vector<Drop> drops_;
  Overlongs overlongs_;
  int64_t groups_ = 0;
  int64_t unread_;
};

}  // namespace sluice::data
