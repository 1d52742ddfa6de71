#include "src/data/rows/review.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "sluice/core/log.h"
#include "src/data/encode/stats.h"

namespace sluice::data {
namespace {

std::string describe(const std::vector<SourceFile>& sources, formats::Origin origin) {
  return sources.at(origin.file).describe(origin.line);
}

std::string describe_room(const Selection& selection) {
  return str(selection.packing().sequence_length, " tokens",
             selection.use() == RecordUse::kPrompts ? " beside objective.max_new_tokens" : "");
}

std::string reason_for(Drop::Cause cause, const Selection& selection) {
  if (cause == Drop::Cause::kHeldOut) return "is a copy of a record that data.eval holds out";
  return cause == Drop::Cause::kOverlong
             ? "is longer than a row, which has room for " + describe_room(selection)
             : "has nothing left to train once it is truncated to " + describe_room(selection);
}

// In the order of the files.
std::vector<DroppedRecord> all_dropped(const Selection& selection,
                                       const std::vector<Drop>& copies) {
  std::vector<DroppedRecord> all = DroppedRecord::listed_in(selection.file());
  for (const std::vector<Drop>* drops : {&selection.drops(), &copies}) {
    for (const auto& [record, cause] : *drops) {
      all.push_back({selection.file().record(record).origin, reason_for(cause, selection)});
    }
  }
  std::ranges::stable_sort(
      all, {}, [](const DroppedRecord& it) { return std::pair(it.origin.file, it.origin.line); });
  return all;
}

void review_lengths(const Selection& selection, const std::vector<SourceFile>& sources,
                    const std::string& key) {
  const auto [count, longest, first] = selection.overlongs();
  if (count == 0) return;
  const std::string finding =
      str(key, ": a row has room for ", describe_room(selection), ", too few for ",
          format_count(count), " of ", format_count(selection.records()), " records (the first is ",
          describe(sources, first), "; the longest has ", longest, " tokens)");
  const Overlong overlong = selection.packing().overlong;
  if (overlong == Overlong::kTruncate) log::warning(finding, ". They are truncated");
  if (overlong == Overlong::kTruncate || overlong == Overlong::kDrop) return;
  throw InputError(finding, overlong == Overlong::kError ? ", and data.overlong is error" : "",
                   ". Set data.overlong=drop to leave them out or data.overlong=truncate to cut ",
                   "them, or raise data.sequence_length if the model and the memory allow it");
}

void require_records(const Selection& selection, const std::vector<SourceFile>& sources,
                     const std::string& key) {
  if (selection.records() == 0) {
    throw InputError(key, " has no records: its files are blank, or hold only a header");
  }
  if (selection.dropped_records() < selection.records()) return;
  const std::vector<Drop>& drops = selection.drops();
  if (std::ranges::count(drops, Drop::Cause::kHeldOut, &Drop::cause) > 0) {
    throw InputError("data.eval holds every record that ", key, " could train on, and held-out ",
                     "data is never trained. Give data.eval other files, or a share such as 0.05");
  }
  const DroppedRecord first = all_dropped(selection, {}).front();
  throw InputError(key, " has nothing to train on: all of its ", format_count(selection.records()),
                   " record(s) are dropped (", describe(sources, first.origin), " ", first.reason,
                   "). ",
                   drops.empty() ? "Mend them, or check data.columns and data.chat_template"
                                 : "Raise data.sequence_length");
}

}  // namespace

void review_records(const Selection& selection, const std::vector<SourceFile>& sources,
                    const std::string& key) {
  const int64_t pairs = EncodeStats::parse(selection.file().encode_stats()).pairs;
  if (pairs > 0 && selection.use() == RecordUse::kSequences) {
    log::warning(key, " has ", format_count(pairs), " preference pairs. The lm objective ",
                 "uses the chosen answers, and not the rejected ones: for those, set ",
                 "objective.type=dpo");
  }
  review_lengths(selection, sources, key);
  require_records(selection, sources, key);
}

std::string list_dropped(const Selection& selection, const std::vector<Drop>& copies,
                         const std::vector<SourceFile>& sources, const std::string& key) {
  const std::vector<DroppedRecord> dropped = all_dropped(selection, copies);
  if (dropped.empty()) return {};
  log::warning(key, ": ", format_count(std::ssize(dropped)), " of ",
               format_count(selection.records()), " records are dropped (",
               describe(sources, dropped.front().origin), " ", dropped.front().reason,
               "). A run lists them in its dropped.jsonl");
  std::string lines;
  for (const auto& [origin, reason] : dropped) {
    const std::string file = sources.at(origin.file).shown_path();
    lines += to_text({{"file", file}, {"line", origin.line}, {"reason", reason}}) + '\n';
  }
  return lines;
}

}  // namespace sluice::data
