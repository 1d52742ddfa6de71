#include "src/engine/resume_point.h"

#include <sstream>
#include <string>

#include "sluice/core/error.h"
#include "sluice/core/log.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The ranks share the reading. What is wrong with it, if anything, comes back in `damage`.
std::shared_ptr<const Checkpoint> open_verified(World& world, const fs::path& folder,
                                                std::string& damage) {
  std::shared_ptr<const Checkpoint> checkpoint;
  std::string problem;
  world.together([&] {
    try {
      checkpoint = std::make_shared<const Checkpoint>(folder);
      checkpoint->verify(world.rank(), world.size());
    } catch (const Damage& error) {
      problem = error.what();
    } catch (const NewerFormat&) {
      throw;
    } catch (const InputError& error) {
      throw InputError(error.what(), ". The checkpoint may well be sound, so it is not passed ",
                       "over. Run the command again once it can be read");
    }
  });
  try {
    world.together([&] {
      if (!problem.empty()) throw InputError(problem);
    });
  } catch (const InputError& error) {
    damage = error.what();
    return nullptr;
  }
  return checkpoint;
}

}  // namespace

std::vector<fs::path> list_on_first_rank(World& world,
                                         const std::function<std::vector<fs::path>()>& list) {
  std::istringstream names(world.on_first_rank([&] {
    std::string text;
    for (const fs::path& path : list()) text += path.string() + '\0';
    return text;
  }));
  std::vector<fs::path> paths;
  for (std::string name; std::getline(names, name, '\0');) paths.emplace_back(name);
  return paths;
}

ResumePoint first_whole(World& world, std::span<const fs::path> folders) {
  if (folders.empty()) return {};
  world.together([&] {
    if (fs::exists(folders[0])) return;
    throw InputError("this rank cannot see ", folders[0], ". All nodes must share that folder");
  });

  ResumePoint point;
  std::string damage;
  for (const fs::path& folder : folders) {
    point.checkpoint = open_verified(world, folder, damage);
    if (point.checkpoint) return point;
    log::warning(folder.string(), " is damaged, and is passed over: ", damage);
    point.damaged.push_back(folder);
  }
  world.together([&] {
    throw InputError("no checkpoint can be read: ", damage, ". Restore the files, or to start ",
                     "afresh name another output");
  });
  return point;
}

}  // namespace sluice
