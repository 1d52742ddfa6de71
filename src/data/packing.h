// How records are cut into segments, and segments laid into rows. Both keep the order of the
// file, so a row follows from the place where it starts, and nothing more need be stored.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "src/data/config.h"
#include "src/formats/token_file.h"

namespace sluice {

struct Position {
  int64_t record = 0;
  int64_t token = 0;
};

struct Segment {
  Position start;
  int64_t tokens = 0;
  bool ends_record = false;  // so its last token has no target
};

struct Packing {
  int64_t sequence_length = 0;
  Overlong overlong = Overlong::kAuto;
  std::optional<bool> pack;  // nothing: plain text only

  bool is_overlong(const Record& record) const { return record.tokens > sequence_length; }
  int64_t kept_tokens(const Record& record) const {
    return is_overlong(record) && overlong == Overlong::kTruncate ? sequence_length : record.tokens;
  }

  // The segments of the row that starts at `at`, which moves on to the next row's start.
  // There are none at the end of the file.
  std::vector<Segment> next_row(const TokenFile& file, const std::vector<bool>& is_included,
                                Position& at) const;
};

}  // namespace sluice
