#include "src/objectives/reward_process.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/event.h"
#include "src/objectives/reward_command.h"

namespace sluice::objectives {
namespace {

// A JSON object: what to load, by its name in the metrics.
std::string functions_of(const ObjectiveConfig& config) {
  const std::vector<std::string> names = config.reward_names();
  Json functions = Json::object();
  for (size_t i = 0; i < names.size(); ++i) {
    const RewardConfig& reward = config.rewards[i];
    if (reward.kind == RewardConfig::Kind::kFunction) functions[names[i]] = reward.function;
    if (reward.kind == RewardConfig::Kind::kNumber) functions[names[i]] = "number";
  }
  return to_text(functions);
}

}  // namespace

RewardProcess::RewardProcess(const ObjectiveConfig& config, const RewardRequest& check,
                             std::function<void()> waiting)
    : timeout_(config.reward_timeout),
      waiting_(std::move(waiting)),
      python_("rewards", {functions_of(config)}, environment_without_secrets(config)) {
  constexpr double kSecondsToLoad = 600;  // a function's file may well load a model
  submit(check);
  await_reply(std::max(timeout_, kSecondsToLoad));
  take_reply();
}

// The functions' files may still have something to flush.
RewardProcess::~RewardProcess() {
  if (calls_.empty()) python_.end_requests(std::chrono::seconds(5));
}

void RewardProcess::submit(const RewardRequest& request) {
  Call& call = calls_.emplace_back(Call{to_text(request.to_json())});
  for (const Submission& submission : request.submissions) call.places.push_back(submission.place);
  if (calls_.size() == 1) send_first();
}

void RewardProcess::advance() {
  if (failure_ || calls_.empty() || !python_.has_reply({})) return;
  try {
    take_reply();
  } catch (const std::exception&) {
    failure_ = std::current_exception();
  }
}

std::map<int64_t, Score> RewardProcess::finish() {
  if (failure_) std::rethrow_exception(failure_);
  while (!calls_.empty()) {
    await_reply(timeout_);
    take_reply();
  }
  return std::exchange(scores_, {});
}

void RewardProcess::send_first() {
  python_.send(calls_.front().request);
  sent_at_ = seconds_now();
}

void RewardProcess::take_reply() {
  const std::vector<Score> scores = parse_scores(python_.receive());
  for (size_t i = 0; i < scores.size(); ++i) scores_[calls_.front().places.at(i)] = scores[i];
  calls_.pop_front();
  if (!calls_.empty()) send_first();
}

void RewardProcess::await_reply(double seconds) {
  while (!python_.has_reply(std::chrono::milliseconds(100))) {
    if (seconds_now() > sent_at_ + seconds) {
      throw Error("the reward functions have not returned after ", seconds, " s. Mend them, or ",
                  "raise objective.reward_timeout");
    }
    waiting_();
  }
}

}  // namespace sluice::objectives
