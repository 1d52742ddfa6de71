#include "dist/activity.h"

#include <algorithm>
#include <iterator>
#include <utility>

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

}  // namespace sluice
