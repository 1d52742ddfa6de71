// What became of the sources' records, beyond what their tokens show. The token file keeps it, so
// that a run from the cache knows as much as the first.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "src/formats/token_file.h"

namespace sluice::data {

// python/sluice/_data/batch.py writes them.
struct EncodeStats {
  // Empty text gives the defaults.
  static EncodeStats parse(const std::string& json);

  int64_t chats = 0;                 // records that went through a chat template
  int64_t pairs = 0;                 // those of them that were preference pairs
  std::optional<int32_t> turn_end;   // the token with which that template ends an answer
  std::vector<int32_t> markers;      // the tokenizer's added tokens that those chats hold, sorted
  std::vector<std::string> columns;  // of any record, if they are kept for reward functions
};

struct DroppedRecord {
  // Those that gave a token file no tokens.
  static std::vector<DroppedRecord> listed_in(const formats::TokenFile& file);
  void list_in(formats::TokenFileWriter& writer) const;

  formats::Origin origin;
  std::string reason;  // completes 'line 7 of "a.jsonl" ...'
};

}  // namespace sluice::data
