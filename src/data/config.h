#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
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

using ColumnNames = std::map<std::string, std::string>;  // by role

// Data whose rows are counted together. A plain list of paths is one source, and in a list with any
// object, each item is one.
struct DataSource {
  std::string label() const;  // in messages and metrics
  bool operator==(const DataSource&) const = default;

  std::vector<std::string> paths;
  std::optional<double> weight;
  std::optional<std::string> name;
  std::optional<DataFormat> format;  // these two stand in for data.format and data.columns
  std::optional<ColumnNames> columns;
};
using DataSources = std::vector<DataSource>;

inline DataSources at_paths(std::vector<std::string> paths) { return {{std::move(paths)}}; }
// Whether they are `random`. It is an InputError beside other data.
bool is_random(const DataSources& sources, const std::string& key);

// data.eval: files of its own, or a share of the training rows.
struct EvalSource {
  DataSources sources;
  double held_out = 0;

  bool given() const { return !sources.empty() || held_out > 0; }
};

// An empty optional stands for "auto".
struct DataConfig {
  static constexpr int64_t kDefaultSequenceLength = 2048;

  DataSources train;
  EvalSource eval;
  std::optional<DataFormat> format;
  ColumnNames columns;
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
  // With a source's own format and columns.
  DataConfig of(const DataSource& source) const;
  // Beside several sources to train on, each path of data.eval is a source too.
  DataSources eval_sources() const;
};

}  // namespace sluice::data
