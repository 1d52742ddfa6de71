#include "src/data/detokenizer.h"

#include <cstring>

#include "sluice/core/error.h"
#include "src/data/tokenizer_files.h"

namespace sluice {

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

}  // namespace sluice
