// Records of ids that were tokenized elsewhere: {"input_ids": [...], "labels": [...], ...}. They
// follow transformers' convention: labels are optional and not shifted, and -100 is not trained.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "sluice/core/error.h"

namespace sluice::data {

struct TokenRecord {
  std::vector<int32_t> ids;     // at least one
  std::vector<int32_t> labels;  // one for each id, or none
};

// A record is malformed. The message completes 'line 7 of "a.jsonl" ...'.
class RecordError : public InputError {
 public:
  using InputError::InputError;
};

// The samples that were packed into the record: usually one, and none if it has no tokens. Masks
// become labels, padding is removed, and keys that Sluice does not know are ignored.
std::vector<TokenRecord> parse_token_record(std::string_view line, int64_t vocabulary);

}  // namespace sluice::data
