#include "src/data/prompt_file.h"

#include <utility>

#include "sluice/core/error.h"
#include "src/data/byte_reader.h"
#include "src/data/sources.h"
#include "src/data/token_records.h"

namespace sluice {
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

}  // namespace sluice
