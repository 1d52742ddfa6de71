#pragma once

#include <string>
#include <vector>

#include "src/data/corpus.h"
#include "src/data/token_records.h"

namespace sluice {

// For people to read: the segments' text, with a line for each stretch that is trained or is not.
// Where there is no tokenizer, their ids. `remarks` is empty, or has a line for each segment.
std::string describe_segments(const std::vector<TokenRecord>& segments,
                              const std::vector<std::string>& remarks,
                              const CorpusContext& context);

}  // namespace sluice
