// How the ranks agree on the checkpoint to go on from. Both functions are collective.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "sluice/dist/world.h"
#include "src/checkpoint/checkpoint.h"

namespace sluice {

struct ResumePoint {
  std::shared_ptr<const Checkpoint> checkpoint;  // null for a fresh start
  std::vector<std::filesystem::path> damaged;    // those that were passed over for it
};

// Another node's view of a shared folder may lag behind.
std::vector<std::filesystem::path> list_on_first_rank(
    World& world, const std::function<std::vector<std::filesystem::path>()>& list);

// The first of `folders` that is whole, with a warning for each before it. It is an InputError if
// there are folders and none is whole, or if one cannot be read to tell.
ResumePoint first_whole(World& world, std::span<const std::filesystem::path> folders);

}  // namespace sluice
