#pragma once

#include <filesystem>
#include <sstream>
#include <string>
#include <type_traits>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"
#include "sluice/dist/world.h"

namespace sluice::runtime {

// World::on_first_rank() for work with any result: none, a list of paths, or what JSON holds.
template <class Work>
auto on_first_rank(World& world, Work work) {
  using Result = decltype(work());
  if constexpr (std::is_void_v<Result>) {
    world.on_first_rank([&] {
      work();
      return "";
    });
  } else if constexpr (std::is_same_v<Result, std::vector<std::filesystem::path>>) {
    // A path may hold any byte but this one, and JSON only UTF-8.
    std::istringstream names(world.on_first_rank([&] {
      std::string text;
      for (const std::filesystem::path& path : work()) text += path.string() + '\0';
      return text;
    }));
    Result paths;
    for (std::string name; std::getline(names, name, '\0');) paths.emplace_back(name);
    return paths;
  } else {
    return Json::parse(world.on_first_rank([&] { return to_text(Json(work())); }))
        .template get<Result>();
  }
}

}  // namespace sluice::runtime
