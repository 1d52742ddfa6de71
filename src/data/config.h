#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sluice {
class Fields;
}  // namespace sluice

namespace sluice::data {

// What a record holds.
enum class DataFormat : uint8_t {
  kText,
  kTokens,
  kMessages,
  kShareGpt,
  kAlpaca,
  kCompletion,
  kPreference,
};
constexpr auto enum_names(DataFormat /*tag*/) {
  return std::array{"text", "tokens", "messages", "sharegpt", "alpaca", "completion", "preference"};
}

// What an objective makes of the user's records. All but the first take two records of a token file
// for each.
enum class RecordUse : uint8_t {
  kSequences,
  kPairs,     // a chosen chat, and a rejected one
  kPrompts,   // a prompt's ids, and its answer's bytes with a 0 after them
  kVerdicts,  // a chat, and one id that says whether its answer is good
};
constexpr auto enum_names(RecordUse /*tag*/) {
  return std::array{"sequences", "pairs", "prompts", "verdicts"};
}

// Which tokens of a chat are trained.
enum class TrainOn : uint8_t { kAssistant, kLast, kAll };
constexpr auto enum_names(TrainOn /*tag*/) { return std::array{"assistant", "last", "all"}; }

// What becomes of a record that is longer than a row.
enum class Overlong : uint8_t { kAuto, kDrop, kTruncate, kError };
constexpr auto enum_names(Overlong /*tag*/) {
  return std::array{"auto", "drop", "truncate", "error"};
}

// data.eval: files of its own, or a share of the training rows.
struct EvalSource {
  std::vector<std::string> paths;
  double held_out = 0;

  bool given() const { return !paths.empty() || held_out > 0; }
};

// An empty optional stands for "auto".
struct DataConfig {
  static constexpr int64_t kDefaultSequenceLength = 2048;

  std::vector<std::string> train;
  EvalSource eval;
  std::optional<DataFormat> format;
  std::map<std::string, std::string> columns;  // a column's name, by its role
  std::optional<std::string> chat_template;
  std::string template_args = "{}";          // a JSON object
  std::optional<std::string> template_date;  // as 2025-01-31; auto is today
  std::vector<std::string> leave_out;        // kinds of pieces of a chat
  TrainOn train_on = TrainOn::kAssistant;
  Overlong overlong = Overlong::kAuto;
  bool skip_bad_records = false;
  std::optional<std::string> cache;
  std::optional<int64_t> sequence_length;  // auto: the default, or the longest chat
  std::optional<bool> pack;
  bool shuffle = true;

  void declare(Fields& fields);
};

}  // namespace sluice::data
