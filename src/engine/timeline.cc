#include "src/engine/timeline.h"

#include <algorithm>
#include <utility>

#include "sluice/core/file.h"

namespace sluice::engine {
namespace {

double end_of(const Timeline::Mark& mark) { return mark.done.time(); }

// When the last of `marks` ended, and no earlier than `floor`.
double latest(const std::vector<Timeline::Mark>& marks, double floor) {
  for (const Timeline::Mark& mark : marks) floor = std::max(floor, end_of(mark));
  return floor;
}

}  // namespace

Timeline::Mark Timeline::add(Entry entry) {
  // Submitting to a GPU's stream blocks on host events. Compute that comes later in the schedule
  // has then waited for those too, though it does not depend on them.
  constexpr double kBlockedSeconds = 1e-3;
  std::vector<Mark>& held = holding_up_submission_;
  if (entry.operation.queue == plan::Queue::kCompute) {
    entry.waits.insert(entry.waits.end(), held.begin(), held.end());
    held.clear();
  } else if (seconds_now() - entry.submitted > kBlockedSeconds) {
    std::ranges::copy_if(entry.waits, std::back_inserter(held),
                         [](const Mark& mark) { return mark.done.done(); });
  }
  entries_.push_back(std::move(entry));
  return {entries_.back().done, first_ + std::ssize(entries_) - 1};
}

Stalls Timeline::take_stalls() {
  Stalls stalls{};
  const Entry* previous = nullptr;
  for (auto entry = entries_.begin() + (counted_ - first_); entry != entries_.end(); ++entry) {
    if (entry->operation.queue != plan::Queue::kCompute) continue;
    if (!entry->waits.empty()) {
      blame(entry->waits,
            previous != nullptr ? previous->done.time() : entries_[counted_ - first_].submitted,
            stalls);
    }
    previous = &*entry;
  }
  // This step's updates stay, for the next step to blame.
  forget_before(std::exchange(counted_, first_ + std::ssize(entries_)));
  return stalls;
}

// Follows the critical path backwards: what ended last is to blame from when it could start, and
// what it waited for is to blame before that.
void Timeline::blame(const std::vector<Mark>& waits, double from, Stalls& stalls) const {
  for (const std::vector<Mark>* marks = &waits; !marks->empty();) {
    const Mark& last = *std::ranges::max_element(*marks, {}, end_of);
    if (last.number < first_ || end_of(last) <= from) return;
    const Entry& culprit = entries_[last.number - first_];
    if (culprit.operation.queue == plan::Queue::kCompute) return;
    stalls.at(static_cast<size_t>(culprit.stall)) +=
        std::max(0.0, end_of(last) - latest(culprit.waits, from));
    marks = &culprit.waits;
  }
}

void Timeline::forget_before(int64_t number) {
  for (; first_ < number && entries_.front().done.done(); ++first_, entries_.pop_front()) {
    if (!observer_) continue;
    const Entry& entry = entries_.front();
    double& free = queue_free_.at(static_cast<size_t>(entry.operation.queue));
    const double end = std::max(free, entry.done.time());
    const double start = latest(entry.waits, std::max(free, entry.submitted));
    observer_({&entry.operation, std::min(start, end), end});
    free = end;
  }
  counted_ = std::max(counted_, first_);
}

Trace::Trace(Timeline& timeline, const plan::ModelLayout& model, int rank)
    : timeline_(timeline), rank_(rank) {
  constexpr auto kQueues = enum_names(plan::Queue{});
  for (size_t queue = 0; queue < kQueues.size(); ++queue) {
    events_.push_back({{"ph", "M"},
                       {"name", "thread_name"},
                       {"pid", rank},
                       {"tid", queue},
                       {"args", {{"name", kQueues.at(queue)}}}});
  }
  timeline.observe([this, &model, origin = seconds_now()](const Span& span) {
    constexpr double kMicroseconds = 1e6;
    events_.push_back({{"ph", "X"},
                       {"name", span.operation->label(model)},
                       {"cat", name_of(span.operation->action)},
                       {"pid", rank_},
                       {"tid", static_cast<int>(span.operation->queue)},
                       {"ts", (span.start - origin) * kMicroseconds},
                       {"dur", (span.end - span.start) * kMicroseconds}});
  });
}

void Trace::save(const std::filesystem::path& folder) const {
  std::filesystem::create_directories(folder);
  replace_file(folder / str("rank-", rank_, ".json"), to_text({{"traceEvents", events_}}));
}

}  // namespace sluice::engine
