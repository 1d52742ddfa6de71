#include "src/objectives/player.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "src/data/rows/datasets.h"

namespace sluice::objectives {
namespace {

// Gathers one rank's completions into calls of the reward functions.
//
// A function sees a group's completions together, since it may compare them. It is called as soon
// as half of the groups that are left have ended: early enough to work beside the decoding, and
// seldom enough for one that asks a server about all its completions at once. No clock has a say,
// so the calls are the same each time.
class Waves {
 public:
  Waves(runtime::Share share, int64_t group_size) : group_size_(group_size) {
    for (int64_t place = share.first; place < share.end; ++place) ++open_[place / group_size].size;
  }

  void add(Submission submission) {
    const int64_t number = submission.place / group_size_;
    Group& group = open_.at(number);
    group.ended.push_back(std::move(submission));
    if (group.ended.size() < group.size) return;
    std::ranges::move(group.ended, std::back_inserter(ready_));
    open_.erase(number);
    ++ready_groups_;
  }

  // Empty, unless it is time for a call.
  std::vector<Submission> take() {
    if (ready_groups_ < open_.size()) return {};
    ready_groups_ = 0;
    std::ranges::sort(ready_, {}, &Submission::place);
    return std::exchange(ready_, {});
  }

 private:
  struct Group {
    size_t size = 0;  // on this rank
    std::vector<Submission> ended;
  };

  int64_t group_size_;
  std::map<int64_t, Group> open_;
  std::vector<Submission> ready_;
  size_t ready_groups_ = 0;
};

std::vector<Score> of_all_ranks(World& world, const std::vector<Score>& own) {
  Json list = Json::array();
  for (const Score& score : own) list.push_back(score.to_json());
  std::vector<Score> all;
  for (const std::string& text : world.all_gather(to_text(list)))
    std::ranges::move(parse_scores(text), std::back_inserter(all));
  return all;
}

}  // namespace

Player::Player(runtime::ModelRunner& runner, const ObjectiveConfig& config,
               const data::Prompting& prompting, Rewards::Context context)
    : runner_(runner), generator_(runner, config.sampling, prompting) {
  context.waiting = [&runner] { runner.note("waiting for the rewards"); };
  runner.world().together([&] { rewards_.emplace(config, std::move(context)); });
}

std::vector<Rollout::Episode> Player::play(const Round& round) {
  World& world = runner_.world();
  std::vector<data::Prompt> records;
  std::vector<generate::Tokens> prompts;
  for (const int64_t row : round.rows) {
    prompts.insert(prompts.end(), round.tries, records.emplace_back(round.prompts.row(row)).tokens);
  }

  Waves waves({std::ssize(prompts), world.rank(), world.size()}, round.tries);
  const auto on_end = [&](int64_t place, const generate::Completion& completion) {
    const auto& [tokens, answer, record] = records[place / round.tries];
    waves.add({place,
               {text_of(tokens), text_of(completion.tokens), answer, completion.truncated},
               completion.tokens,
               record});
  };
  const auto after_pass = [&] {
    rewards_->advance();
    if (std::vector<Submission> wave = waves.take(); !wave.empty())
      rewards_->submit(std::move(wave), round.steps_done);
  };
  std::vector<generate::Completion> completions =
      generator_.complete(prompts, round.key, {.on_end = on_end, .after_pass = after_pass});

  runner_.note("rewarding completions");
  std::vector<Score> scores;
  world.together([&] { scores = rewards_->finish(round.steps_done); });
  scores = of_all_ranks(world, scores);
  std::vector<Rollout::Episode> episodes;
  episodes.reserve(prompts.size());
  for (size_t i = 0; i < prompts.size(); ++i) {
    episodes.push_back(
        {std::move(prompts[i]), std::move(completions[i]), rewards_->total(scores[i]), scores[i]});
  }
  return episodes;
}

Json Player::describe(const Rollout::Episode& episode) const {
  Json line{{"prompt", text_of(episode.prompt)},
            {"completion", text_of(episode.completion.tokens)},
            {"truncated", episode.completion.truncated},
            {"reward", episode.reward},
            {"rewards", episode.score.rewards}};
  if (!episode.score.extra.empty()) line["extra"] = episode.score.extra;
  return line;
}

std::string Player::text_of(const generate::Tokens& tokens) const {
  return valid_utf8(generator_.detokenizer().text(tokens));
}

}  // namespace sluice::objectives
