#pragma once

#include <filesystem>
#include <string>

namespace sluice::checkpoint {

// Describes a checkpoint, or an output folder's newest, for people. With `verify`, every file's
// checksum is checked first.
std::string inspect_checkpoint(const std::filesystem::path& path, bool verify);

}  // namespace sluice::checkpoint
