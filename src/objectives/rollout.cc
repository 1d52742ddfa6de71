#include "src/objectives/rollout.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include <nlohmann/json.hpp>

namespace sluice::objectives {
namespace {

constexpr const char* kRolloutFile = "rollout.json";
constexpr int64_t kMaxRolloutBytes = 16 * kGiB;
constexpr double kLeastDeviation = 1e-4;

// JSON has written what is not finite as null.
std::vector<double> numbers_in(const Json& list) {
  std::vector<double> numbers;
  for (const Json& item : list) {
    numbers.push_back(item.is_null() ? std::numeric_limits<double>::quiet_NaN()
                                     : item.get<double>());
  }
  return numbers;
}

}  // namespace

Rollout::Rollout(std::vector<Episode> episodes, int64_t group_size)
    : episodes_(std::move(episodes)), group_size_(group_size) {
  check(group_size > 1 && std::ssize(episodes_) % group_size == 0, "a rollout has a broken group");
  for (int64_t first = 0; first < std::ssize(episodes_); first += group_size) {
    const auto group = std::span(episodes_).subspan(first, group_size);
    double sum = 0;
    for (const Episode& episode : group) sum += episode.reward;
    const double mean = sum / static_cast<double>(group_size);
    double squares = 0;
    for (const Episode& episode : group) squares += std::pow(episode.reward - mean, 2);
    const double deviation = std::sqrt(squares / static_cast<double>(group_size - 1));

    const bool flat = std::ranges::count(group, group[0].reward, &Episode::reward) == group_size;
    flat_groups_ += flat ? 1 : 0;
    for (const Episode& episode : group) {
      advantages_.push_back(flat ? 0 : (episode.reward - mean) / (deviation + kLeastDeviation));
      starts_.push_back(starts_.back() + std::ssize(episode.completion.tokens));
    }
  }
}

data::Row Rollout::row(int64_t index) const {
  const generate::Tokens& prompt = episodes_.at(index).prompt;
  const generate::Tokens& completion = episodes_[index].completion.tokens;
  data::Row row{.tokens = prompt, .targets = generate::Tokens(prompt.size() - 1, kUntrained)};
  row.tokens.insert(row.tokens.end(), completion.begin(), completion.end() - 1);
  row.targets.insert(row.targets.end(), completion.begin(), completion.end());
  row.segment_lengths = {narrow<int32_t>(row.tokens.size())};
  return row;
}

Metrics Rollout::metrics() const {
  Metrics metrics = describe_episodes(episodes_);
  metrics.emplace_back("flat_groups", static_cast<double>(flat_groups_ * group_size_) /
                                          static_cast<double>(episodes_.size()));
  return metrics;
}

void Rollout::save_to(const std::filesystem::path& folder) const {
  Json list = Json::array();
  for (const auto& [prompt, completion, reward] : episodes_) {
    list.push_back({{"prompt", prompt},
                    {"completion", completion.tokens},
                    {"truncated", completion.truncated},
                    {"reward", reward}});
  }
  replace_file(folder / kRolloutFile, to_text({{"group_size", group_size_},
                                               {"episodes", list},
                                               {"sampled_from", sampled_from},
                                               {"reference", reference}}));
}

std::optional<Rollout> Rollout::find(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / kRolloutFile)) return std::nullopt;
  const Json saved = Json::parse(read_file(folder / kRolloutFile, kMaxRolloutBytes));
  std::vector<Episode> episodes;
  for (const Json& item : saved.at("episodes")) {
    episodes.push_back(
        {item.at("prompt"), {item.at("completion"), item.at("truncated")}, item.at("reward")});
  }
  Rollout rollout(std::move(episodes), saved.at("group_size"));
  rollout.sampled_from = numbers_in(saved.at("sampled_from"));
  rollout.reference = numbers_in(saved.at("reference"));
  return rollout;
}

Metrics describe_episodes(const std::vector<Rollout::Episode>& episodes) {
  double rewards = 0;
  double tokens = 0;
  double truncated = 0;
  for (const Rollout::Episode& episode : episodes) {
    rewards += episode.reward;
    tokens += static_cast<double>(episode.completion.tokens.size());
    truncated += episode.completion.truncated ? 1 : 0;
  }
  const auto count = static_cast<double>(episodes.size());
  return {
      {"reward", rewards / count}, {"length", tokens / count}, {"truncated", truncated / count}};
}

}  // namespace sluice::objectives
