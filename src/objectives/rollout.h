#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "src/data/dataset.h"
#include "src/generate/generator.h"
#include "src/objectives/algorithm.h"
#include "src/objectives/judge.h"

namespace sluice::objectives {

// A batch of rewarded completions, as rows in which only the completion is trained. Every rank has
// all of it, so a checkpoint can keep it for any number of ranks.
class Rollout final : public data::Dataset {
 public:
  struct Episode {
    generate::Tokens prompt;
    generate::Completion completion;
    double reward = 0;  // NaN if none applies
    Score score;
  };

  // Each `group_size` episodes in a row have the same prompt.
  Rollout(std::vector<Episode> episodes, int64_t group_size, bool scales_rewards);

  // In a checkpoint's folder.
  static std::optional<Rollout> find(const std::filesystem::path& folder, bool scales_rewards);
  void save_to(const std::filesystem::path& folder) const;

  data::DatasetCounts counts() const override { return {.rows = std::ssize(episodes_)}; }
  data::Row row(int64_t index) const override;

  const Episode& episode(int64_t index) const { return episodes_.at(index); }
  // How far the reward is above its group's mean: in standard deviations, if rewards are scaled.
  double advantage(int64_t index) const { return advantages_.at(index); }
  // Where a completion's tokens start, among those of all.
  int64_t start(int64_t index) const { return starts_.at(index); }
  int64_t length(int64_t index) const { return start(index + 1) - start(index); }
  int64_t tokens() const { return starts_.back(); }
  Metrics metrics() const;
  bool is_flat() const { return flat_groups_ * group_size_ == std::ssize(episodes_); }

  // Log-probabilities of all those tokens; empty where the loss has no need of them.
  std::vector<double> sampled_from;  // by the model as it was
  std::vector<double> reference;

 private:
  std::vector<Episode> episodes_;
  int64_t group_size_;
  std::vector<double> advantages_;
  std::vector<int64_t> starts_{0};
  int64_t flat_groups_ = 0;
};

// The mean reward, length and truncated share, and the mean of each reward by name.
Metrics describe_episodes(const std::vector<Rollout::Episode>& episodes);

}  // namespace sluice::objectives
