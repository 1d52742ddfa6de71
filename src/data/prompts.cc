#include "src/data/prompts.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "src/data/chat_template.h"
#include "src/data/encode/encoder.h"
#include "src/data/python.h"
#include "src/data/sources/files.h"
#include "src/data/sources/readers.h"
#include "src/data/sources/token_records.h"
#include "src/data/tokenizer_files.h"

namespace sluice::data {
namespace {

std::vector<int32_t> prompt_ids(const std::string& line, int64_t vocabulary,
                                const std::string& where) {
  try {
    std::vector<TokenRecord> samples = parse_token_record(line, vocabulary);
    if (samples.empty()) throw RecordError("has no tokens. Remove the record");
    if (samples.size() > 1) throw RecordError("packs several samples. Give each on a line");
    return std::move(samples.front().ids);
  } catch (const RecordError& problem) {
    throw InputError(where, " ", problem.what());
  }
}

}  // namespace

std::vector<GivenPrompt> read_prompt_file(const std::filesystem::path& path, int64_t vocabulary) {
  constexpr int64_t kMaxPromptBytes = 256 * kMiB;  // all prompts are held at once
  constexpr const char* kExpected =
      R"(expected JSON Lines in UTF-8, each a string, {"prompt": "..."} or {"input_ids": [...]})";
  ByteReader reader(path);
  if (!std::filesystem::is_regular_file(path)) {
    throw InputError(str(path), " is a folder or a pipe; expected a file");
  }
  if (std::filesystem::file_size(path) > kMaxPromptBytes) {
    throw InputError(str(path), " is larger than ", format_bytes(kMaxPromptBytes), ". Split it");
  }
  std::vector<GivenPrompt> prompts;
  for (std::string line; reader.next_line(line);) {
    const std::string where = SourceFile{path}.describe(reader.line_number());
    const Json record = line.find('"') != std::string::npos ? parse_json(line, where) : Json();
    if (record.contains("input_ids")) {
      prompts.push_back({.tokens = prompt_ids(line, vocabulary, where)});
      continue;
    }
    if (!record.is_string() && !record.is_object())
      throw InputError(where, " is not a prompt; ", kExpected);
    prompts.push_back({.content = record});
  }
  if (prompts.empty()) throw InputError(str(path), " has no prompts; ", kExpected);
  return prompts;
}

namespace {

Prompting as_bytes(const Json& texts) {
  Prompting result{.token_bytes = Detokenizer::table_of_bytes()};
  for (const Json& text : texts) {
    std::vector<int32_t>& ids = result.prompts.emplace_back();
    for (const unsigned char byte : text.get_ref<const std::string&>()) ids.push_back(byte);
  }
  return result;
}

Prompting through_python(const PromptRequest& request, const DataConfig& config) {
  const auto chat_template =
      request.as_chat ? chosen_chat_template(config, request.tokenizer) : std::nullopt;
  Json arguments{{"encoder", encoder_settings(config, chat_template, request.vocabulary)},
                 {"format", config.format ? Json(name_of(*config.format)) : Json()},
                 {"columns", config.columns},
                 {"prompts", request.prompts},
                 {"as_chat", request.as_chat}};
  arguments["encoder"]["takes_images"] = request.takes_images;
  PythonCommand command(
      "prompts",
      {to_text(arguments), find_tokenizer_json(request.tokenizer).value_or(kByteTokenizer)});
  const Json reply = Json::parse(command.receive());
  return {reply.at("ids"), reply.at("end_tokens"), command.receive(), reply.at("attachments")};
}

}  // namespace

Prompting tokenize_prompts(const PromptRequest& request, const DataConfig& config) {
  require_tokenizer(request.tokenizer, request.vocabulary, "a prompt");
  const bool plain = request.tokenizer == kByteTokenizer &&
                     std::ranges::all_of(request.prompts, [&](const Json& prompt) {
                       return prompt.is_string() && !request.as_chat;
                     });
  Prompting result = plain ? as_bytes(request.prompts) : through_python(request, config);
  for (size_t i = 0; i < result.prompts.size(); ++i) {
    if (!result.prompts[i].empty()) continue;
    throw InputError("the prompt ", to_text(request.prompts[i]),
                     " has no tokens, and this tokenizer ",
                     "has none that begins a text. Give it a word to go on from");
  }
  return result;
}

std::string Detokenizer::table_of_bytes() {
  std::string table;
  for (int byte = 0; byte < kByteVocabulary; ++byte) table += {1, 0, 0, 0, static_cast<char>(byte)};
  return table;
}

Detokenizer::Detokenizer(std::string_view table) {
  while (!table.empty()) {
    uint32_t bytes = 0;
    check(table.size() >= sizeof bytes, "a detokenizer's table ends within a length");
    std::memcpy(&bytes, table.data(), sizeof bytes);
    table.remove_prefix(sizeof bytes +
                        by_id_.emplace_back(table.substr(sizeof bytes, bytes)).size());
  }
}

std::string Detokenizer::text(std::span<const int32_t> tokens) const {
  std::string joined;
  for (const int32_t token : tokens) {
    if (token < std::ssize(by_id_)) joined += by_id_[token];
  }
  return joined;
}

}  // namespace sluice::data
