#include "src/data/config.h"

#include <algorithm>
#include <chrono>
#include <regex>

#include "core/fields.h"

namespace sluice::data {
namespace {

constexpr int64_t kMaxSequenceLength = int64_t{1} << 24U;

Codec<EvalSource> eval_codec() {
  const auto read = [](const Json& json) -> std::optional<EvalSource> {
    if (const auto share = codec::number({.max = 1, .excludes_max = true}).read(json)) {
      return EvalSource{.held_out = *share};
    }
    if (const auto paths = codec::paths().read(json)) return EvalSource{.paths = *paths};
    return std::nullopt;
  };
  const auto write = [](const EvalSource& source) {
    if (!source.given()) return Json(nullptr);
    return source.paths.empty() ? Json(source.held_out) : Json(source.paths);
  };
  return {"a path, a list of paths, a share below 1, or null", read, write};
}

// python/sluice/_data/columns.py says which format has which.
constexpr auto kRoles = std::to_array<std::string_view>({"text",
                                                         "messages",
                                                         "conversations",
                                                         "instruction",
                                                         "input",
                                                         "output",
                                                         "history",
                                                         "prompt",
                                                         "completion",
                                                         "chosen",
                                                         "rejected",
                                                         "system",
                                                         "tools",
                                                         "input_ids",
                                                         "labels",
                                                         "attention_mask",
                                                         "assistant_masks",
                                                         "completion_mask",
                                                         "loss_mask",
                                                         "seq_lengths",
                                                         "position_ids",
                                                         "label",
                                                         "kto_tag",
                                                         "chat_template_kwargs",
                                                         "images",
                                                         "rejected_response"});

using ColumnNames = std::map<std::string, std::string>;

Codec<ColumnNames> columns_codec() {
  const auto read = [](const Json& json) -> std::optional<ColumnNames> {
    if (!json.is_object()) return std::nullopt;
    ColumnNames names;
    for (const auto& [role, name] : json.items()) {
      if (std::ranges::count(kRoles, role) == 0 || !name.is_string()) return std::nullopt;
      names[role] = name;
    }
    return names;
  };
  return {R"(an object such as {"prompt": "NAME"}, with keys among )" + join(kRoles), read,
          [](const ColumnNames& names) { return Json(names); }};
}

Codec<std::string> object_codec() {
  const auto read = [](const Json& json) {
    return json.is_object() ? std::optional(to_text(json)) : std::nullopt;
  };
  return {"an object", read, [](const std::string& text) { return Json::parse(text); }};
}

Codec<std::string> date_codec() {
  const auto read = [](const Json& json) -> std::optional<std::string> {
    const std::string text = json.is_string() ? json.get<std::string>() : "";
    std::smatch parts;
    if (!std::regex_match(text, parts, std::regex(R"((\d{4})-(\d\d)-(\d\d))"))) return std::nullopt;
    const auto date =
        std::chrono::year(std::stoi(parts[1])) / std::stoi(parts[2]) / std::stoi(parts[3]);
    return date.ok() ? std::optional(text) : std::nullopt;
  };
  return {"a date such as 2025-01-31", read, [](const std::string& text) { return Json(text); }};
}

// python/sluice/_data/pieces.py says what each is.
constexpr auto kPieces = std::to_array<std::string_view>(
    {"system", "thoughts", "tools", "tool_calls", "call_text", "tool_results", "media", "label"});

using Pieces = std::vector<std::string>;

Codec<Pieces> pieces_codec() {
  const auto read = [](const Json& json) -> std::optional<Pieces> {
    if (json.is_object()) return std::nullopt;
    Pieces pieces;
    for (const Json& name : json) {  // a bare name is a list of one
      if (!name.is_string()) return std::nullopt;
      if (std::ranges::count(kPieces, pieces.emplace_back(name)) == 0) return std::nullopt;
    }
    return pieces;
  };
  return {"one or a list of " + join(kPieces), read,
          [](const Pieces& pieces) { return Json(pieces); }};
}

}  // namespace

void DataConfig::declare(Fields& fields) {
  fields.add("data.train", train, codec::paths(),
             "Training data: a file, folder, pattern or list of them; `random` for benchmarks");
  fields.add("data.eval", eval, eval_codec(),
             "Evaluation data, given like data.train, or the share of its rows to hold out");
  fields.add("data.format", format, codec::or_auto(codec::choice<DataFormat>()),
             "What the records hold; auto goes by their columns");
  fields.add("data.columns", columns, columns_codec(),
             "The column for each role, where its name is not the usual one");
  fields.add("data.chat_template", chat_template, codec::or_auto(codec::text()),
             "A file of Jinja, Jinja itself, chatml or plain; auto is the model's, else plain");
  fields.add("data.template_args", template_args, object_codec(),
             R"(Variables for the chat template, such as {"enable_thinking": false})");
  fields.add(
      "data.template_date", template_date, codec::or_auto(date_codec()),
      "The date for a chat template that prints one; auto is the day of a run's first start");
  fields.add("data.leave_out", leave_out, pieces_codec(),
             "Kinds of pieces to remove from every chat, such as thoughts or tools");
  fields.add("data.train_on", train_on, codec::choice<TrainOn>(),
             "What is trained in a chat: the assistant's turns, its last one, or every token");
  fields.add("data.overlong", overlong, codec::choice<Overlong>(),
             "Records longer than a row: auto splits text and refuses the rest, which drop leaves "
             "out");
  fields.add("data.skip_bad_records", skip_bad_records, codec::boolean(),
             "Leaves out records that are malformed or that the template rejects, and lists them");
  fields.add("data.cache", cache, codec::or_auto(codec::text()),
             "Folder for tokenized data, which all ranks must see; auto is ~/.cache/sluice");
  fields.add("data.sequence_length", sequence_length,
             codec::or_auto(codec::integer(1, kMaxSequenceLength)),
             "Input tokens a row; auto is 2048 or the longest chat, up to the model's limit");
  fields.add("data.pack", pack, codec::or_auto(codec::boolean()),
             "Fill each row with several records; auto does so for plain text only");
  fields.add("data.shuffle", shuffle, codec::boolean(), "Take the rows in a new order every epoch");
}

}  // namespace sluice::data
