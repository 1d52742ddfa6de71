// The `report` command.
#pragma once

#include <filesystem>

namespace sluice::train {

// Writes `output`/report.html, and returns its path. The page has no script, and needs no other
// file. The run may be finished, stopped, failed or still going.
std::filesystem::path write_report(const std::filesystem::path& output);

}  // namespace sluice::train
