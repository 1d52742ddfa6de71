// What an output folder says of its run, which may still be going.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"

namespace sluice::train {

using Scalars = std::vector<std::pair<std::string, double>>;

// The numbers in a line of metrics.jsonl, by name: train/loss, eval/loss, wait_seconds/disk.
Scalars scalars_of(const Json& event);

struct Point {
  double step = 0;
  double value = 0;
};
using Series = std::vector<Point>;  // in the order of steps, and finite

struct History {
  // An InputError if `output` holds no run, or one of its files is damaged.
  static History read(const std::filesystem::path& output);

  // Empty if no line has it. Names are as from scalars_of().
  const Series& operator[](const std::string& name) const;
  double sum(const std::string& name) const;

  Json config;
  Json summary = Json::object();  // empty while a job runs, and after it is killed
  std::map<std::string, Series> series;
  std::vector<std::vector<Json>> completions;  // lines of completions.jsonl, for a few steps
};

}  // namespace sluice::train
