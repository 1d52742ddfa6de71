// What an output folder says of its run, which may still be going.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"

namespace sluice::train {

using Scalars = std::vector<std::pair<std::string, double>>;

// The numbers in a line of metrics.jsonl, by name: train/loss, eval/loss, wait_seconds/disk.
// python/sluice/_tracking/journal.py gives trackers the same names.
Scalars scalars_of(const Json& event);

struct Point {
  double step = 0;
  double value = 0;
};
using Series = std::vector<Point>;  // in the order of steps, and finite

struct Figure {
  const char* title;
  const char* name;
};
// What an objective may say of a step, as train/NAME, and of an evaluation, as eval/NAME.
inline constexpr auto kObjectiveFigures =
    std::to_array<Figure>({{"Loss", "loss"},
                           {"Token accuracy", "token_accuracy"},
                           {"Reward", "reward"},
                           {"Completion length", "length"},
                           {"KL divergence", "kl"},
                           {"Margin", "margin"},
                           {"Accuracy", "accuracy"}});
// What an evaluation may say of each source, as NAME/SOURCE.
inline constexpr auto kSourceFigures = std::to_array<Figure>(
    {{"Evaluation loss", "source_loss"}, {"Evaluation reward", "source_reward"}});

struct History {
  // An InputError if `output` holds no run, or one of its files is damaged.
  static History read(const std::filesystem::path& output);

  // Empty if no line has it. Names are as from scalars_of().
  const Series& operator[](const std::string& name) const;
  double sum(const std::string& name) const;
  // Each NAME for which there is a series `group`/NAME.
  std::vector<std::string> members(const std::string& group) const;

  int64_t steps() const { return std::ssize((*this)["train/seconds"]); }
  std::string status() const;
  // "next token", "DPO", "DPO (ipo)". The losses of two runs compare only if this is the same.
  std::string objective() const;
  // The figure that makes an evaluation the best, and that evaluation, once a job has named it.
  std::string judged_by() const;
  std::optional<Point> best() const;

  std::filesystem::path folder;  // canonical
  Json config;
  Json summary = Json::object();  // empty while a job runs, and after it is killed
  std::map<std::string, Series> series;
  std::vector<std::vector<Json>> completions;  // lines of completions.jsonl, for a few steps
};

}  // namespace sluice::train
