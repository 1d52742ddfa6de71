#pragma once

#include <filesystem>
#include <string>

namespace sluice::checkpoint {

// Describes a checkpoint, or the one that an output folder stands for, for people. With `verify`,
// every file's checksum is checked first.
std::string inspect_checkpoint(const std::filesystem::path& path, bool verify);

}  // namespace sluice::checkpoint
