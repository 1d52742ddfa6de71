#include "src/checkpoint/config.h"

#include "core/fields.h"

namespace sluice::checkpoint {
namespace {

using Interval = CheckpointConfig::Interval;
using Resume = CheckpointConfig::Resume;

Codec<Interval> interval_codec() {
  const auto read = [](const Json& json) -> std::optional<Interval> {
    Interval interval;
    for (const Json& item : json.is_array() ? json : Json::array({json})) {
      const std::optional<int64_t> steps = codec::integer(1).read(item);
      const std::optional<double> seconds = codec::duration().read(item);
      if (steps && interval.steps == 0) {
        interval.steps = *steps;
      } else if (seconds && interval.seconds == 0) {
        interval.seconds = *seconds;
      } else {
        return std::nullopt;
      }
    }
    return json.empty() ? std::nullopt : std::optional(interval);
  };
  const auto write = [](const Interval& it) {
    if (it.seconds == 0) return Json(it.steps);
    const Json time = codec::duration().write(it.seconds);
    return it.steps > 0 ? Json::array({it.steps, time}) : time;
  };
  return {"a number of steps or a time such as \"30m\", or a list of both", read, write};
}

Codec<Resume> resume_codec() {
  const auto read = [](const Json& json) -> std::optional<Resume> {
    if (json.is_boolean()) return Resume{json.get<bool>()};
    if (json == "auto") return Resume{};
    const std::optional<std::string> path = codec::text().read(json);
    return path ? std::optional(Resume{true, path}) : std::nullopt;
  };
  const auto write = [](const Resume& it) {
    return it.allowed ? Json(it.from.value_or("auto")) : Json(false);
  };
  return {"auto, false, or a checkpoint's path", read, write};
}

}  // namespace

void CheckpointConfig::declare(Fields& fields) {
  Codec<std::vector<std::string>> keys = codec::paths();
  keys.expected = "a key or a list of keys";
  fields.add("checkpoint.every", every, codec::or_null(interval_codec()),
             "How often to save; null saves only at a stop and at the end");
  fields.add("checkpoint.keep", keep, codec::integer(1), "How many of the newest to keep");
  fields.add("checkpoint.keep_every", keep_every, codec::or_null(codec::integer(1)),
             "Also keeps those whose step is a multiple of this");
  fields.add("checkpoint.at_end", at_end, codec::boolean(), "Saves after the last step");
  fields.add("checkpoint.resume", resume, resume_codec(),
             "auto goes on from the output's newest; a path names the checkpoint to go on from");
  fields.add("checkpoint.allow_changes", allow_changes, keys,
             "Keys that may differ from the checkpoint's");
}

}  // namespace sluice::checkpoint
