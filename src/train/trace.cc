#include "src/train/trace.h"

#include "sluice/core/file.h"

namespace sluice {

Trace::Trace(Timeline& timeline, const ModelLayout& model, int rank)
    : timeline_(timeline), rank_(rank) {
  constexpr auto kQueues = enum_names(Queue{});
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

}  // namespace sluice
