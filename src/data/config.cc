#include "src/data/config.h"

#include <algorithm>
#include <chrono>
#include <regex>

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice::data {
namespace {

constexpr int64_t kMaxSequenceLength = int64_t{1} << 24U;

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
                                                         "videos",
                                                         "audios",
                                                         "rejected_response"});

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

Fields fields_of(DataSource& source) {
  Fields fields;
  fields.add("path", source.paths, codec::paths(), "");
  fields.add("weight", source.weight,
             codec::or_null(codec::number({.max = 1e15, .excludes_min = true})), "");
  fields.add("name", source.name, codec::or_null(codec::text()), "");
  fields.add("format", source.format, codec::or_auto(codec::choice<DataFormat>()), "");
  fields.add("columns", source.columns, codec::or_null(columns_codec()), "");
  return fields;
}

Codec<DataSources> sources_codec(const std::string& key) {
  const auto read = [key](const Json& json) -> std::optional<DataSources> {
    if (const auto paths = codec::paths().read(json))
      return paths->empty() ? DataSources() : at_paths(*paths);
    DataSources sources;
    for (const Json& item : json.is_array() ? json : Json::array({json})) {
      if (!item.is_object() && !item.is_string()) return std::nullopt;
      DataSource& source = sources.emplace_back();
      const std::string place = str("item ", sources.size(), " of ", key);
      fields_of(source).read(item.is_object() ? item : Json{{"path", item}}, place);
      if (source.paths.empty()) throw InputError(place, " has no path");
    }
    return sources;
  };
  const auto write = [](DataSources sources) {
    if (sources.size() == 1 && sources == at_paths(sources[0].paths)) return Json(sources[0].paths);
    Json items = Json::array();
    for (DataSource& source : sources) items.push_back(fields_of(source).to_json());
    return items;
  };
  return {R"(a path, or a list of paths or of objects such as {"path": PATH, "weight": 2})", read,
          write};
}

Codec<EvalSource> eval_codec() {
  const Codec<DataSources> files = sources_codec("data.eval");
  const auto read = [files](const Json& json) -> std::optional<EvalSource> {
    if (const auto share = codec::number({.max = 1, .excludes_max = true}).read(json)) {
      return EvalSource{.held_out = *share};
    }
    if (const auto sources = files.read(json)) return EvalSource{.sources = *sources};
    return std::nullopt;
  };
  const auto write = [files](const EvalSource& eval) {
    if (!eval.given()) return Json(nullptr);
    return eval.sources.empty() ? Json(eval.held_out) : files.write(eval.sources);
  };
  return {"paths as for data.train, a share below 1, or null", read, write};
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

std::string DataSource::label() const { return name.value_or(join(paths)); }

bool is_random(const DataSources& sources, const std::string& key) {
  const auto lists_it = [](const DataSource& it) {
    return std::ranges::count(it.paths, "random") > 0;
  };
  if (std::ranges::none_of(sources, lists_it)) return false;
  if (sources.size() == 1 && sources[0].paths.size() == 1) return true;
  throw InputError(key, " lists `random` beside other data; expected it alone. For a file of ",
                   "that name, write ./random");
}

DataConfig DataConfig::of(const DataSource& source) const {
  DataConfig own = *this;
  if (source.format) own.format = source.format;
  own.columns = source.columns.value_or(columns);
  return own;
}

DataSources DataConfig::eval_sources() const {
  if (train.size() < 2 || eval.sources.size() != 1 || eval.sources[0].name) return eval.sources;
  DataSources each;
  for (const std::string& path : eval.sources[0].paths)
    each.emplace_back(eval.sources[0]).paths = {path};
  return each;
}

void DataConfig::declare(Fields& fields) {
  fields.add("data.train", train, sources_codec("data.train"),
             "Training data: files, folders, patterns or hf:NAME; `random` for benchmarks");
  fields.add("data.eval", eval, eval_codec(),
             "Evaluation data, given like data.train, or the share of its rows to hold out");
  fields.add("data.format", format, codec::or_auto(codec::choice<DataFormat>()),
             "What the records hold; auto goes by their columns");
  fields.add("data.columns", columns, columns_codec(),
             "The column for each role, where its name is not the usual one");
  fields.add(
      "data.chat_template", chat_template, codec::or_auto(codec::text()),
      "A name such as chatml, a file of Jinja, or Jinja itself; auto is the model's, else plain");
  fields.add("data.template_args", template_args, codec::object(),
             R"(Variables for the chat template, such as {"enable_thinking": false})");
  fields.add(
      "data.template_date", template_date, codec::or_auto(date_codec()),
      "The date for a chat template that prints one; auto is the day of a run's first start");
  fields.add("data.leave_out", leave_out, pieces_codec(),
             "Kinds of pieces to remove from every chat, such as thoughts or tools");
  fields.add("data.train_on", train_on, codec::choice<TrainOn>(),
             "What is trained in a chat: the assistant's turns, its last one, or every token");
  fields.add("data.overlong", overlong, codec::choice<Overlong>(),
             "What becomes of a record that is longer than a row; auto splits text, and refuses "
             "any other");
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
