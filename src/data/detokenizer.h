#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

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

}  // namespace sluice
