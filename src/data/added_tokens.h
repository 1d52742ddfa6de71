// model.add_tokens.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace sluice::data {

struct GrownTokenizer {
  std::filesystem::path folder;
  std::vector<int64_t> ids;  // of the tokens, some of which it may have had already
};

// A copy of `tokenizer` (as in CorpusContext) that has these special tokens. It lies in data.cache,
// so all that reads or exports a tokenizer takes it like any other.
GrownTokenizer add_tokens(const std::optional<std::string>& tokenizer,
                          const std::vector<std::string>& tokens,
                          const std::optional<std::string>& cache);

}  // namespace sluice::data
