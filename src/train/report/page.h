// The `report` command.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace sluice::train {

// Writes the page of one run, or one that compares several, and returns its path. That is `file`,
// else report.html in the one run's folder, else comparison.html in the working folder. The page
// has no script, and needs no other file. A run may be finished, stopped, failed or still going.
std::filesystem::path write_report(const std::vector<std::filesystem::path>& outputs,
                                   const std::optional<std::filesystem::path>& file);

}  // namespace sluice::train
