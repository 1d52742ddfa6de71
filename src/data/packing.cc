#include "src/data/packing.h"

#include <algorithm>

namespace sluice {

std::vector<Segment> Packing::next_row(const TokenFile& file, const std::vector<bool>& is_included,
                                       Position& at) const {
  std::vector<Segment> row;
  int64_t room = sequence_length;
  bool is_shared = true;  // whether the row takes any record that packs
  while (room > 0 && at.record < file.records()) {
    const Record record = file.record(at.record);
    const int64_t kept = is_included[at.record] ? kept_tokens(record) : 0;
    const int64_t left = kept - at.token;
    // A last piece of one token has no target, and was itself the target of the piece before.
    if (left == 0 || (left == 1 && at.token > 0)) {
      at = {at.record + 1, 0};
      continue;
    }
    const bool is_text = record.kind == RecordKind::kText;
    const bool packs = pack.value_or(is_text);
    const bool joins = (packs && is_shared) || record.link == Link::kSameRow;
    // Text that must be cut anyway may as well be cut where it fills the row.
    const bool fits = left <= room || (is_text && kept > sequence_length);
    if (!row.empty() && !(joins && fits)) break;

    const int64_t tokens = std::min(left, room);
    row.push_back({at, tokens, tokens == left});
    at.token += tokens;
    room -= tokens;
    is_shared = packs;
  }
  return row;
}

}  // namespace sluice
