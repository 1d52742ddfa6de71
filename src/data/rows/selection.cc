#include "src/data/rows/selection.h"

#include <algorithm>
#include <utility>

#include "sluice/core/numeric.h"
#include "sluice/core/random.h"

namespace sluice::data {

std::vector<Segment> Packing::next_row(const formats::TokenFile& file,
                                       const std::vector<bool>& is_included, Position& at) const {
  std::vector<Segment> row;
  int64_t room = sequence_length;
  bool is_shared = true;  // whether the row takes any record that packs
  size_t source = 0;
  while (room > 0 && at.record < file.records()) {
    const formats::Record record = file.record(at.record);
    const int64_t kept = is_included[at.record] ? kept_tokens(record) : 0;
    const int64_t left = kept - at.token;
    // A last piece of one token has no target, and was itself the target of the piece before.
    if (left == 0 || (left == 1 && at.token > 0)) {
      at = {at.record + 1, 0};
      continue;
    }
    const bool is_text = record.kind == formats::RecordKind::kText;
    const bool packs = pack.value_or(is_text);
    const bool joins = (packs && is_shared) || record.link == formats::Link::kSameRow;
    // Text that must be cut anyway may as well be cut where it fills the row.
    const bool fits = left <= room || (is_text && kept > sequence_length);
    if (!row.empty() && (!joins || !fits || source_of(record) != source)) break;

    source = source_of(record);
    const int64_t tokens = std::min(left, room);
    row.push_back({at, tokens, tokens == left});
    at.token += tokens;
    room -= tokens;
    is_shared = packs;
  }
  return row;
}

Group Group::around(const formats::TokenFile& file, int64_t record) {
  Group group{record, record + 1};
  while (file.record(group.first).link != formats::Link::kNone) --group.first;
  while (group.end < file.records() && file.record(group.end).link != formats::Link::kNone)
    ++group.end;
  return group;
}

uint64_t Group::digest(const formats::TokenFile& file) const {
  uint64_t mixed = 0;
  for (int64_t record = first; record < end; ++record) {
    mixed = RandomKey(mixed).bits(file.digest(record));
  }
  return mixed;
}

Selection::Selection(std::shared_ptr<const formats::TokenFile> file, Packing packing, RecordUse use,
                     const formats::TokenFile* held_out)
    : file_(std::move(file)),
      packing_(std::move(packing)),
      use_(use),
      is_included_(file_->records(), true),
      unread_(std::ranges::count(file_->dropped(), '\n')) {
  std::vector<uint64_t> held;
  if (held_out != nullptr) {
    for_each_group(*held_out, [&](Group group) { held.push_back(group.digest(*held_out)); });
    std::ranges::sort(held);
  }
  for_each_group(*file_, [&](Group group) {
    ++groups_;
    if (!held.empty() && std::ranges::binary_search(held, group.digest(*file_))) {
      drop(group, Drop::Cause::kHeldOut);
    } else {
      select(group);
    }
  });
}

bool Selection::opens_group(int64_t record) const {
  while (file_->record(record).link != formats::Link::kNone) {
    if (includes(--record)) return false;
  }
  return true;
}

void Selection::select(Group group) {
  const int64_t tokens = overlong_tokens(group);
  if (tokens == 0) return;
  if (overlongs_.count++ == 0) overlongs_.first = file_->record(group.first).origin;
  overlongs_.longest = std::max(overlongs_.longest, tokens);
  // A cut could go through an image.
  const bool has_images =
      use_ != RecordUse::kPrompts && file_->record(group.end - 1).has_attachment;
  if (packing_.overlong != Overlong::kTruncate || has_images) {
    drop(group, Drop::Cause::kOverlong);
    return;
  }
  int64_t kept = 0;
  for (int64_t record = group.first; record < group.end; ++record) {
    is_included_[record] = trains_once_cut(record);
    if (includes(record)) ++kept;
  }
  const bool needs_both = use_ == RecordUse::kPairs || use_ == RecordUse::kVerdicts;
  const bool is_usable = needs_both ? kept == 2 && differs_once_cut(group) : kept > 0;
  if (!is_usable) drop(group, Drop::Cause::kCutToNothing);
}

// Those of its longest record that neither fits a row nor is split; 0 if it has none.
int64_t Selection::overlong_tokens(Group group) const {
  const bool splits = use_ == RecordUse::kSequences && (packing_.overlong == Overlong::kAuto ||
                                                        packing_.overlong == Overlong::kDrop);
  if (use_ == RecordUse::kPrompts) group.end = group.first + 1;  // the answer takes no room
  int64_t longest = 0;
  for (int64_t index = group.first; index < group.end; ++index) {
    const formats::Record record = file_->record(index);
    // A later piece of a labelled record would be an answer without its question.
    if (splits && record.kind != formats::RecordKind::kLabelled) continue;
    if (packing_.is_overlong(record)) longest = std::max(longest, record.tokens);
  }
  return longest;
}

bool Selection::trains_once_cut(int64_t record) const {
  if (file_->record(record).kind != formats::RecordKind::kLabelled) return true;
  std::vector<int32_t> targets(packing_.kept_tokens(file_->record(record)) - 1);
  file_->read_labels(record, 1, targets);
  return std::ranges::any_of(targets, [](int32_t target) { return target != kUntrained; });
}

bool Selection::differs_once_cut(Group pair) const {
  const auto kept_ids = [&](int64_t record) {
    std::vector<int32_t> ids(packing_.kept_tokens(file_->record(record)));
    file_->read_ids(record, 0, ids);
    return ids;
  };
  return kept_ids(pair.first) != kept_ids(pair.first + 1);
}

void Selection::drop(Group group, Drop::Cause cause) {
  std::fill(is_included_.begin() + group.first, is_included_.begin() + group.end, false);
  drops_.push_back({group.first, cause});
}

}  // namespace sluice::data
