// Generation's text: prompts into ids, and the ids that it makes back into text.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"
#include "src/data/config.h"

namespace sluice::data {

// One of the two is given.
struct GivenPrompt {
  Json content;  // as in a PromptRequest
  std::vector<int32_t> tokens;
};

// JSON Lines, each a string, {"input_ids": [...]}, or a record with a prompt or a chat.
std::vector<GivenPrompt> read_prompt_file(const std::filesystem::path& path, int64_t vocabulary);

struct PromptRequest {
  const Json& prompts;                   // a list of texts, and of records as GRPO reads them
  bool as_chat = false;                  // a text is a user's message, for the chat template
  std::optional<std::string> tokenizer;  // as in CorpusContext
  int64_t vocabulary = 0;
  bool takes_images = false;
};

// What generation needs of a tokenizer.
struct Prompting {
  std::vector<std::vector<int32_t>> prompts;  // none is empty
  std::vector<int32_t> end_tokens;            // the tokenizer's, and the chat template's
  std::string token_bytes;                    // a table for Detokenizer
  std::vector<std::string> attachments;       // by prompt, as in a token file; or none at all
};

// `config` gives the chat template, and the records' columns. Plain text in bytes needs no Python.
Prompting tokenize_prompts(const PromptRequest& request, const DataConfig& config);

// The bytes that each token stands for. Special tokens, and ids that the tokenizer lacks, have
// none.
class Detokenizer {
 public:
  // A table, as python/sluice/_data/spelling.py writes it.
  static std::string table_of_bytes();
  explicit Detokenizer(std::string_view table = {});

  // A character may be spread over several tokens, so the text may start or end within one.
  std::string text(std::span<const int32_t> tokens) const;

 private:
  std::vector<std::string> by_id_;
};

}  // namespace sluice::data
