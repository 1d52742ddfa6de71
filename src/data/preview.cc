#include "src/data/preview.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"
#include "sluice/core/numeric.h"
#include "sluice/core/text.h"
#include "src/data/python.h"
#include "src/data/tokenizer_files.h"

namespace sluice {
namespace {

struct Stretch {
  size_t segment;
  bool is_trained;
  std::vector<int32_t> ids;
};

std::vector<Stretch> stretches_of(const std::vector<TokenRecord>& segments) {
  std::vector<Stretch> stretches;
  for (size_t segment = 0; segment < segments.size(); ++segment) {
    const auto& [ids, labels] = segments[segment];
    for (size_t i = 0; i < ids.size(); ++i) {
      const bool is_trained = labels[i] != kUntrained;
      if (i == 0 || is_trained != stretches.back().is_trained) {
        stretches.push_back({segment, is_trained});
      }
      stretches.back().ids.push_back(ids[i]);
    }
  }
  return stretches;
}

// As JSON, which shows blanks and keeps control characters from the terminal.
std::vector<std::string> spell(const std::vector<Stretch>& stretches,
                               const CorpusContext& context) {
  std::vector<std::string> texts;
  texts.reserve(stretches.size());
  for (const auto& [segment, is_trained, ids] : stretches) {
    const bool is_bytes =
        context.tokenizer == kByteTokenizer && std::ranges::max(ids) < kByteVocabulary;
    texts.push_back(is_bytes ? to_text(std::string(ids.begin(), ids.end())) : to_text(ids));
  }
  if (const auto tokenizer_json = find_tokenizer_json(context.tokenizer)) {
    std::vector<std::string> arguments{*tokenizer_json, str(context.vocabulary)};
    arguments.insert(arguments.end(), texts.begin(), texts.end());
    PythonCommand decoder("decode", arguments);
    for (std::string& text : texts) text = to_text(decoder.receive());
  }
  return texts;
}

}  // namespace

std::string describe_segments(const std::vector<TokenRecord>& segments,
                              const std::vector<std::string>& remarks,
                              const CorpusContext& context) {
  const std::vector<Stretch> stretches = stretches_of(segments);
  const std::vector<std::string> texts = spell(stretches, context);
  std::string lines;
  for (size_t i = 0; i < stretches.size(); ++i) {
    const size_t segment = stretches[i].segment;
    if (i == 0 || segment != stretches[i - 1].segment) {
      lines += str("\n", segment + 1, ": ", format_count(std::ssize(segments[segment].ids)),
                   " tokens\n");
    }
    lines += str(stretches[i].is_trained ? "  trained  " : "  context  ", texts[i], "\n");
    const bool is_last = i + 1 == stretches.size() || stretches[i + 1].segment != segment;
    if (is_last && !remarks.empty()) lines += str("  ", remarks.at(segment), "\n");
  }
  return lines;
}

}  // namespace sluice
