#pragma once

#include <vector>

#include "src/train/report/history.h"
#include "src/train/report/html.h"

namespace sluice::train {

// The page of several runs. Objectives' figures are on different scales, so only runs with the same
// objective share a chart of them.
Html comparison_page(const std::vector<History>& runs);

}  // namespace sluice::train
