#include "src/data/sources/token_records.h"

#include <strings.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <string>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"
#include "sluice/core/numeric.h"

namespace sluice::data {
namespace {

using Values = std::optional<std::vector<int32_t>>;  // nothing, if the record lacks the column

constexpr const char* kExpected = R"(expected {"input_ids": [...], "labels": [...]} on each line)";
constexpr size_t kExcerptBytes = 60;

Json parse_object(std::string_view line) {
  Json json;
  try {
    json = parse_json(line, "");
  } catch (const InputError& problem) {
    // The parser was given a single line, so its own line number would mislead.
    constexpr std::string_view kOwnLine = "line 1, ";
    std::string message = problem.what();
    if (const size_t at = message.find(kOwnLine); at != std::string::npos) {
      message.erase(at, kOwnLine.size());
    }
    throw RecordError(message.substr(1), "; ", kExpected);
  }
  if (!json.is_object()) throw RecordError("is a JSON ", json.type_name(), "; ", kExpected);
  return json;
}

[[noreturn]] void refuse_untokenized(const Json& record) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : record.items()) keys.push_back(key);
  throw RecordError("has no input_ids among its keys (", join(keys).substr(0, kExcerptBytes), "); ",
                    kExpected);
}

// One of a record's lists, and the values that it may hold.
struct Column {
  const char* key;  // in any case, as in a table
  const char* meaning;
  int64_t limit = INT32_MAX;  // values run from 0 to below this
  bool may_be_untrained = false;

  Values read(const Json& record) const {
    for (const auto& [name, list] : record.items()) {
      if (strcasecmp(name.c_str(), key) == 0 && !list.is_null()) return values_of(list);
    }
    return std::nullopt;
  }

  Values read_beside(const std::vector<int32_t>& ids, const Json& record) const {
    Values values = read(record);
    if (values && values->size() != ids.size()) {
      throw RecordError("has ", values->size(), " values in ", key, " and ", ids.size(),
                        " in input_ids; expected one for each id");
    }
    return values;
  }

  std::vector<int32_t> values_of(const Json& list) const {
    if (!list.is_array()) {
      throw RecordError("has a JSON ", list.type_name(), " as its ", key, "; expected a list");
    }
    std::vector<int32_t> values;
    values.reserve(list.size());
    for (const Json& item : list) {
      const bool is_flag = item.is_boolean() && std::strstr(key, "mask") != nullptr;
      if (!is_flag && !(item.is_number() && allows(item.get<double>()))) {
        throw RecordError("is malformed: ", key, "[", values.size(), "] is ",
                          to_text(item).substr(0, kExcerptBytes), "; expected ", meaning,
                          ", from 0 to ", limit - 1, may_be_untrained ? ", or -100" : "");
      }
      values.push_back(item.get<int32_t>());
    }
    return values;
  }

  bool allows(double value) const {
    if (may_be_untrained && value == kUntrained) return true;
    return value >= 0 && value < static_cast<double>(limit) && value == std::floor(value);
  }
};

// A token is trained only where its label and every mask agree.
Values read_labels(const Json& record, const std::vector<int32_t>& ids, const Column& column) {
  Values labels = column.read_beside(ids, record);
  for (const char* key : {"assistant_masks", "completion_mask", "loss_mask"}) {
    const Values mask = Column{key, "a flag", 2}.read_beside(ids, record);
    if (!mask) continue;
    if (!labels) labels = ids;
    for (size_t i = 0; i < ids.size(); ++i) {
      if ((*mask)[i] == 0) (*labels)[i] = kUntrained;
    }
  }
  return labels;
}

// Where seq_lengths starts a sample. The lengths may count the padding or not.
void mark_lengths(const std::vector<int32_t>& lengths, const std::vector<size_t>& unpadded,
                  std::vector<bool>& starts) {
  size_t total = 0;
  for (const int32_t length : lengths) total += length;
  if (total != starts.size() && total != unpadded.size()) {
    throw RecordError("has seq_lengths that add up to ", total, ", and ", unpadded.size(),
                      " input_ids; expected a length for each sample that it packs");
  }
  size_t at = 0;
  for (const int32_t length : lengths) {
    const auto first = total == starts.size() ? std::ranges::lower_bound(unpadded, at)
                                              : unpadded.begin() + narrow<int64_t>(at);
    if (first != unpadded.end()) starts[*first] = true;
    at += length;
  }
}

}  // namespace

std::vector<TokenRecord> parse_token_record(std::string_view line, int64_t vocabulary) {
  constexpr const char* kId = "an id in the model's vocabulary";
  const Json json = parse_object(line);
  const Values ids = Column{"input_ids", kId, vocabulary}.read(json);
  if (!ids) refuse_untokenized(json);
  const Values labels = read_labels(json, *ids, {"labels", kId, vocabulary, true});
  const Values owners = Column{"attention_mask", "a sample's number"}.read_beside(*ids, json);
  const Values positions = Column{"position_ids", "a position"}.read_beside(*ids, json);

  std::vector<size_t> unpadded;
  std::vector<bool> starts(ids->size());
  for (size_t i = 0; i < ids->size(); ++i) {
    if (owners && (*owners)[i] == 0) continue;
    starts[i] = unpadded.empty() || (owners && (*owners)[i] != (*owners)[unpadded.back()]) ||
                (positions && (*positions)[i] <= (*positions)[unpadded.back()]);
    unpadded.push_back(i);
  }
  if (const Values lengths = Column{"seq_lengths", "a length"}.read(json)) {
    mark_lengths(*lengths, unpadded, starts);
  }

  std::vector<TokenRecord> samples;
  for (const size_t i : unpadded) {
    if (starts[i]) samples.emplace_back();
    samples.back().ids.push_back((*ids)[i]);
    if (labels) samples.back().labels.push_back((*labels)[i]);
  }
  return samples;
}

}  // namespace sluice::data
