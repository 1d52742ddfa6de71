#include "src/objectives/rollout.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <span>
#include <utility>

#include <nlohmann/json.hpp>

namespace sluice::objectives {
namespace {

constexpr const char* kRolloutFile = "rollout.json";
constexpr int64_t kMaxRolloutBytes = 16 * kGiB;
constexpr double kLeastDeviation = 1e-4;

std::vector<double> numbers_in(const Json& list) {
  std::vector<double> numbers;
  for (const Json& item : list) numbers.push_back(number_in(item));
  return numbers;
}

std::vector<double> without_nans(std::vector<double> values) {
  std::erase_if(values, [](double value) { return std::isnan(value); });
  return values;
}

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Those that it has.
std::vector<double> rewards_of(std::span<const Rollout::Episode> episodes) {
  std::vector<double> rewards(episodes.size());
  std::ranges::transform(episodes, rewards.begin(), &Rollout::Episode::reward);
  return without_nans(rewards);
}

double sample_deviation(const std::vector<double>& values) {
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) squares += std::pow(value - mean, 2);
  return std::sqrt(squares / static_cast<double>(values.size() - 1));
}

}  // namespace

Rollout::Rollout(std::vector<Episode> episodes, int64_t group_size, bool scales_rewards)
    : episodes_(std::move(episodes)), group_size_(group_size) {
  check(group_size > 1 && std::ssize(episodes_) % group_size == 0, "a rollout has a broken group");
  for (int64_t first = 0; first < std::ssize(episodes_); first += group_size) {
    const auto group = std::span(episodes_).subspan(first, group_size);
    const std::vector<double> rewards = rewards_of(group);
    const bool flat = std::ranges::adjacent_find(rewards, std::not_equal_to()) == rewards.end();
    flat_groups_ += flat ? 1 : 0;
    const double mean = mean_of(rewards);
    const double unit = scales_rewards && !flat ? sample_deviation(rewards) + kLeastDeviation : 1;
    for (const Episode& episode : group) {
      const bool is_neutral = flat || std::isnan(episode.reward);
      advantages_.push_back(is_neutral ? 0 : (episode.reward - mean) / unit);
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
  for (const auto& [prompt, completion, reward, score] : episodes_) {
    list.push_back({{"prompt", prompt},
                    {"completion", completion.tokens},
                    {"truncated", completion.truncated},
                    {"reward", reward},
                    {"score", score.to_json()}});
  }
  replace_file(folder / kRolloutFile, to_text({{"group_size", group_size_},
                                               {"episodes", list},
                                               {"sampled_from", sampled_from},
                                               {"reference", reference}}));
}

std::optional<Rollout> Rollout::find(const std::filesystem::path& folder, bool scales_rewards) {
  if (!std::filesystem::exists(folder / kRolloutFile)) return std::nullopt;
  const Json saved = Json::parse(read_file(folder / kRolloutFile, kMaxRolloutBytes));
  std::vector<Episode> episodes;
  for (const Json& item : saved.at("episodes")) {
    episodes.push_back({item.at("prompt"),
                        {item.at("completion"), item.at("truncated")},
                        number_in(item.at("reward")),
                        item.contains("score") ? Score::from_json(item["score"]) : Score()});
  }
  Rollout rollout(std::move(episodes), saved.at("group_size"), scales_rewards);
  rollout.sampled_from = numbers_in(saved.at("sampled_from"));
  rollout.reference = numbers_in(saved.at("reference"));
  return rollout;
}

Metrics describe_episodes(const std::vector<Rollout::Episode>& episodes) {
  std::vector<double> lengths;
  std::vector<double> truncated;
  std::map<std::string, std::vector<double>> named;
  for (const auto& [prompt, completion, reward, score] : episodes) {
    lengths.push_back(static_cast<double>(completion.tokens.size()));
    truncated.push_back(completion.truncated ? 1 : 0);
    for (const auto& [name, value] : score.rewards) named["rewards/" + name].push_back(value);
    for (const auto& [name, value] : score.logged) named["logged/" + name].push_back(value);
  }
  Metrics metrics{{"reward", mean_of(rewards_of(episodes))},
                  {"length", mean_of(lengths)},
                  {"truncated", mean_of(truncated)}};
  for (const auto& [name, values] : named)
    metrics.emplace_back(name, mean_of(without_nans(values)));
  return metrics;
}

}  // namespace sluice::objectives
