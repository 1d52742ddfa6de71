// Token files, kept under a hash of all that went into them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "src/data/encoder.h"

namespace sluice {

// The absolute path that data.cache stands for.
std::filesystem::path cache_folder(const std::optional<std::string>& setting);

// The token file that `encoder` writes, which it is asked to do only if `folder` lacks a sound one.
// Jobs may share a folder without waiting for each other: each writes a partial token file of its
// own and then renames it, and all would write the same bytes.
std::filesystem::path cached_token_file(const std::filesystem::path& folder,
                                        const Encoder& encoder);

}  // namespace sluice
