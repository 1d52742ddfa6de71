// The content of summary.json.
#pragma once

#include <array>
#include <cstdint>

#include "src/train/worker.h"

namespace sluice {

enum class Status : uint8_t { kFinished, kStopped, kFailed };
constexpr auto enum_names(Status /*tag*/) { return std::array{"finished", "stopped", "failed"}; }

// Collective, unless the run has failed: the other ranks may be out of reach then, so the peaks are
// this rank's own.
Json summarize(Worker& worker, Status status, int64_t step);

}  // namespace sluice
