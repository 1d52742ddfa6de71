#include "sluice/data/prompt_file.h"

#include "sluice/core/error.h"
#include "sluice/data/sources.h"
#include "sluice/data/text_reader.h"
#include "sluice/data/token_records.h"

namespace sluice {

std::vector<GivenPrompt> read_prompt_file(const std::filesystem::path& path, int64_t vocabulary) {
  constexpr int64_t kMaxPromptBytes = 256 * kMiB;  // all prompts are held at once
  constexpr const char* kExpected =
      R"(expected JSON Lines in UTF-8, each a string, {"prompt": "..."} or {"input_ids": [...]})";
  TextReader reader(path);
  if (!std::filesystem::is_regular_file(path)) {
    throw InputError(str(path), " is a folder or a pipe; expected a file");
  }
  if (std::filesystem::file_size(path) > kMaxPromptBytes) {
    throw InputError(str(path), " is larger than ", format_bytes(kMaxPromptBytes), ". Split it");
  }
  std::vector<GivenPrompt> prompts;
  for (std::string line; reader.next_filled_line(line);) {
    const std::string where = SourceFile{path}.describe(reader.line_number());
    const Json record = line.find('"') != std::string::npos ? parse_json(line, where) : Json();
    if (record.contains("input_ids")) {
      prompts.push_back({.tokens = parse_token_record(line, vocabulary, where).ids});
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
