#pragma once

#include <cstdint>
#include <ostream>

#include "src/train/config.h"

namespace sluice {

struct PrepareOptions {
  int64_t show = 0;      // how many of the first records
  bool as_json = false;  // then `out` gets the records, or with none to show, the counts
};

// `sluice prepare`: fetches the model and tokenizes the data, so that a run needs neither the
// network nor the time. Takes no GPU and no ranks, and leaves the output folder alone.
void run_prepare(const Config& config, const PrepareOptions& options, std::ostream& out);

}  // namespace sluice
