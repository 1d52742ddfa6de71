// A data set's folder often holds its test split beside the one to train on. Hugging Face's
// datasets tells them apart by words in the names of files and folders, and so does this.
#pragma once

#include <cstdint>
#include <vector>

#include "src/data/sources.h"

namespace sluice {

enum class Split : uint8_t { kUnnamed, kTrain, kHeldOut };

// That of each file. Only what follows the folder that they share has a bearing on it.
std::vector<Split> splits_of(const std::vector<SourceFile>& files);

}  // namespace sluice
