#include "dist/heartbeat.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "sluice/core/text.h"

namespace sluice {

void Activity::note(int64_t step, std::string what) {
  const std::lock_guard lock(mutex_);
  noted_ = {noted_.progress + 1, step, std::move(what)};
}

void Activity::track(std::string what, Event done) {
  const std::lock_guard lock(mutex_);
  submitted_.push_back({noted_.step, std::move(what), std::move(done)});
  // Or the memory held would grow with the rate of steps.
  constexpr size_t kBacklog = 256;
  while (submitted_.size() > kBacklog && submitted_.front().done.done()) {
    submitted_.pop_front();
    ++noted_.progress;
  }
}

Activity::Report Activity::review() {
  std::unique_lock lock(mutex_);
  Report report = noted_;
  std::ranges::move(submitted_, std::back_inserter(unfinished_));
  submitted_.clear();
  lock.unlock();

  finished_ += static_cast<int64_t>(
      std::erase_if(unfinished_, [](const Operation& operation) { return operation.done.done(); }));
  report.progress += finished_;
  if (!unfinished_.empty()) {
    report.step = unfinished_.front().step;
    report.what = unfinished_.front().what;
  }
  return report;
}

std::string describe_rank(int rank, const Heartbeat& last) {
  if (last.phase == Heartbeat::Phase::kUnknown) return str("rank ", rank);
  return str("rank ", rank, " on ", last.host.characters.data(), " (step ", last.step, ": ",
             last.what.characters.data(), ")");
}

std::string describe_standstill(std::span<const Heartbeat> ranks, double seconds) {
  const auto how_far = [](const Heartbeat& rank) {
    return std::pair(rank.phase == Heartbeat::Phase::kDone, rank.collectives);
  };
  const auto describe = [&](auto rank) {
    return describe_rank(static_cast<int>(rank - ranks.begin()), *rank);
  };
  const auto behind = std::ranges::min_element(ranks, {}, how_far);
  const auto ahead = std::ranges::max_element(ranks, {}, how_far);
  const std::string duration = format_duration(seconds);

  if (ranks.size() == 1) return str(describe(behind), " has made no progress for ", duration);
  if (how_far(*behind) == how_far(*ahead)) {
    return str("no rank has made progress for ", duration, ", and none is behind the others. The ",
               "first is ", describe(behind));
  }
  const auto others = std::ranges::count(ranks, how_far(*behind), how_far) - 1;
  return str(describe(behind), " has made no progress for ", duration,
             others > 0 ? str(", like ", others, " more") : "", ", and holds up ", describe(ahead));
}

}  // namespace sluice
