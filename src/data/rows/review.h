// Nothing is dropped unasked, and nothing unseen. `key` is the setting that named the sources.
#pragma once

#include <string>
#include <vector>

#include "src/data/rows/selection.h"
#include "src/data/sources/files.h"

namespace sluice::data {

// Refuses data that is too long for its rows without the user's leave, or of which nothing is left.
void review_records(const Selection& selection, const std::vector<SourceFile>& sources,
                    const std::string& key);

// Warns of the records that are dropped, and returns their lines of dropped.jsonl. `copies` are
// those that holding out a share has left out.
std::string list_dropped(const Selection& selection, const std::vector<Drop>& copies,
                         const std::vector<SourceFile>& sources, const std::string& key);

}  // namespace sluice::data
