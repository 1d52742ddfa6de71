#include "src/train/metrics.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <utility>

#include <nlohmann/json.hpp>

#include "sluice/core/log.h"

namespace sluice::train {
namespace {

std::string right(int width, const std::string& text) { return str(std::setw(width), text); }

Json event_of(const char* kind, int64_t step, const objectives::Metrics& values) {
  Json event{{"event", kind}, {"step", step}};
  for (const auto& [name, value] : values) event[name] = value;
  return event;
}

// The terminal has room for a few.
std::string headline(const objectives::Metrics& values) {
  std::string text;
  for (const auto& [name, value] : values) {
    if (std::isnan(value)) continue;
    if (name == "margin" || name == "accuracy" || name == "reward" || name == "length" ||
        name == "kl") {
      text += str("  ", name, " ", right(6, format_fixed(value, name == "length" ? 1 : 3)));
    }
  }
  return text;
}

}  // namespace

MetricsLog::MetricsLog(const std::filesystem::path& path, int64_t steps_done, int64_t total_steps)
    : file_(path, File::Mode::kUpdate),
      ends_unevaluated_(steps_done == 0),
      tensorboard_(path.parent_path() / "tensorboard", steps_done),
      completions_(path.parent_path()),
      total_steps_(total_steps) {
  std::ifstream lines(path);
  int64_t read = 0;
  int64_t damaged = 0;
  int64_t last_step = 0;
  for (std::string line; std::getline(lines, line);) {
    read += std::ssize(line) + 1;
    const Json event = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!event.is_object() || !event.value("step", Json()).is_number()) {
      // It stays for the user to mend, unless it is what a crash has made of the lines to drop.
      if (last_step == steps_done || lines.eof()) continue;
      if (line.find_first_not_of(" \t\r") != std::string::npos) ++damaged;
    } else if (event["step"] > steps_done) {
      break;
    } else {
      last_step = event["step"];
      ends_unevaluated_ = last_step == steps_done && event.value("event", Json()) == "step";
      if (event.value("lr", Json()).is_number()) last_lr_ = event["lr"];
      if (event.value("event", Json()) == "eval") evaluations_.push_back(event);
    }
    bytes_ = read;
  }
  if (damaged > 0) log::warning(path, " has ", damaged, " damaged line(s), which are kept");
  if (bytes_ > 0) file_.write(bytes_ - 1, "\n");  // the last line may have lacked it
  std::filesystem::resize_file(path, bytes_);
}

void MetricsLog::step(const StepMetrics& metrics) {
  const double rate = static_cast<double>(metrics.tokens) / metrics.seconds;
  Json waits;
  for (size_t stall = 0; stall < metrics.stalls.size(); ++stall) {
    waits[enum_names(engine::Stall{}).at(stall)] = metrics.stalls.at(stall);
  }
  Json event = event_of("step", metrics.step, metrics.objective);
  event.update({{"epoch", metrics.epoch},
                {"grad_norm", metrics.grad_norm},
                {"lr", metrics.lr},
                {"loss_scale", metrics.loss_scale},
                {"skipped", metrics.skipped},
                {"tokens", metrics.tokens},
                {"trained_tokens", metrics.trained_tokens},
                {"seconds", metrics.seconds},
                {"tokens_per_second", rate},
                {"mfu", metrics.mfu},
                {"collective_bytes", metrics.collective_bytes},
                {"wait_seconds", waits}});
  for (const auto& [name, tokens] : metrics.source_tokens) event["source_tokens"][name] = tokens;
  append(event);

  // A running mean of the last twenty steps or so, without the first, which warms everything up.
  const auto weight = static_cast<double>(std::clamp<int64_t>(steps_seen_++, 1, 20));
  typical_seconds_ += (metrics.seconds - typical_seconds_) / weight;
  const std::string total = std::to_string(total_steps_);
  const std::string start =
      str("step ", right(narrow<int>(total.size()), std::to_string(metrics.step)), "/", total,
          "  loss ", right(7, format_fixed(metrics.objective[0].second, 4)));
  const std::string figures =
      str(headline(metrics.objective), "  norm ", right(7, format_fixed(metrics.grad_norm, 3)),
          "  lr ", std::scientific, std::setprecision(2), metrics.lr, "  ",
          right(9, format_count(std::llround(rate))), " tokens/s", "  MFU ",
          right(4, format_fixed(100 * metrics.mfu, 1)), "%");
  const double seconds_left = typical_seconds_ * static_cast<double>(total_steps_ - metrics.step);
  const std::string end = str("  ", right(6, format_duration(seconds_left)), " left",
                              metrics.skipped ? "  skipped" : "");
  // A narrow terminal cuts the live line's end off.
  if (!live_.show(start + end + figures)) return log::info(start, figures, end);
  live_line_ = start + figures + end;
}

void MetricsLog::end_steps() {
  live_.clear();
  if (!live_line_.empty()) log::info(std::exchange(live_line_, ""));
}

void MetricsLog::evaluation(int64_t step, const objectives::Evaluation& result,
                            const std::string& data) {
  const std::string by_source = str("source_", result.measure.name);
  Json event = event_of("eval", step, result.metrics);
  for (const auto& [name, value] : result.by_source) event[by_source][name] = value;
  event["data"] = data;
  append(event);
  log::info("eval at step ", step, ": ", result.describe(4));
}

// As JSON on the terminal too, which keeps a model's control characters from it.
void MetricsLog::sample(int64_t step, const std::string& prompt, const std::string& completion) {
  append({{"event", "sample"}, {"step", step}, {"prompt", prompt}, {"completion", completion}});
  log::info("sample at step ", step, ": ", to_text(prompt), " -> ", to_text(completion));
}

// One write for each line, so that a reader never sees half of one. Non-finite numbers become null.
void MetricsLog::append(const Json& event) {
  const std::string line = to_text(event) + "\n";
  file_.write(bytes_, line);
  bytes_ += std::ssize(line);
  tensorboard_.add(event);
}

}  // namespace sluice::train
