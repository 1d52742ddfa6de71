// What generation needs of a tokenizer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/json.h"
#include "src/data/config.h"

namespace sluice {

struct PromptRequest {
  const Json& prompts;                   // a list of texts, and of records as GRPO reads them
  bool as_chat = false;                  // a text is a user's message, for the chat template
  std::optional<std::string> tokenizer;  // as in CorpusContext
  int64_t vocabulary = 0;
};

struct Prompting {
  std::vector<std::vector<int32_t>> prompts;  // none is empty
  std::vector<int32_t> end_tokens;            // the tokenizer's, and the chat template's
  std::string token_bytes;                    // a table for Detokenizer
};

// `config` gives the chat template, and the records' columns. Plain text in bytes needs no Python.
Prompting tokenize_prompts(const PromptRequest& request, const DataConfig& config);

}  // namespace sluice
