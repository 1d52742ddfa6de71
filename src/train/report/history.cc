#include "src/train/report/history.h"

#include <algorithm>
#include <fstream>
#include <numeric>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "src/train/completion_log.h"
#include "src/train/report/parts.h"

namespace sluice::train {

Scalars scalars_of(const Json& event) {
  Scalars scalars;
  const auto take = [&](const std::string& group, const std::string& name, const Json& value) {
    if (value.is_number()) scalars.emplace_back(group + "/" + name, value.get<double>());
    if (value.is_boolean()) scalars.emplace_back(group + "/" + name, value.get<bool>() ? 1 : 0);
  };
  const std::string kind = event.at("event");
  for (const auto& [name, value] : event.items()) {
    if (name != "step") take(kind == "step" ? "train" : kind, name, value);
    if (!value.is_object()) continue;
    for (const auto& [part, number] : value.items()) take(name, part, number);
  }
  return scalars;
}

namespace {

bool is_event(const Json& line) {
  return line.is_object() && line.value("event", Json()).is_string() &&
         line.value("step", Json()).is_number();
}

std::map<std::string, Series> read_series(const std::filesystem::path& path) {
  std::ifstream lines(path);
  if (!lines) throw InputError("cannot read ", path, ": ", errno_text());
  std::map<std::string, Series> series;
  double step = 0;
  int64_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    const Json event = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!is_event(event) && lines.eof() && number > 1) break;  // torn by a crash
    if (!is_event(event) || event["step"] < step) {
      throw InputError(path.string(), ", line ", number, ", is not ",
                       is_event(event) ? "in the order of steps" : "an event with a step, in JSON",
                       ". Restore the file, or remove that line");
    }
    step = event["step"];
    for (const auto& [name, value] : scalars_of(event)) series[name].push_back({step, value});
  }
  return series;
}

}  // namespace

History History::read(const std::filesystem::path& output) {
  for (const char* name : {"config.json", "metrics.jsonl"}) {
    if (std::filesystem::is_regular_file(output / name)) continue;
    throw InputError(output, " has no ", name, "; expected the output folder of `sluice train`");
  }
  History history;
  history.folder = std::filesystem::canonical(output);
  history.config = read_json_object(output / "config.json");
  history.series = read_series(output / "metrics.jsonl");
  constexpr size_t kStepsShown = 4;
  history.completions = CompletionLog::read_some(output, kStepsShown);
  if (std::filesystem::exists(output / "summary.json")) {
    history.summary = read_json_object(output / "summary.json");
  }
  return history;
}

const Series& History::operator[](const std::string& name) const {
  static const Series none;
  const auto found = series.find(name);
  return found == series.end() ? none : found->second;
}

double History::sum(const std::string& name) const {
  const Series& points = (*this)[name];
  return std::accumulate(points.begin(), points.end(), 0.0,
                         [](double total, const Point& point) { return total + point.value; });
}

std::vector<std::string> History::members(const std::string& group) const {
  std::vector<std::string> names;
  for (const auto& [name, points] : series) {
    if (name.starts_with(group + "/")) names.push_back(name.substr(group.size() + 1));
  }
  return names;
}

std::string History::status() const {
  if (summary.empty()) return "still running, or killed";
  return plain(lookup(summary, "/status")) +
         (lookup(summary, "/out_of_patience") == true ? " early, out of patience" : "");
}

std::string History::objective() const {
  const Json type = lookup(config, "/objective/type");
  if (type != "dpo" && type != "grpo") return "next token";
  const std::string name = type == "dpo" ? "DPO" : "GRPO";
  const Json loss = lookup(config, "/objective/loss");
  const bool is_usual = !loss.is_string() || loss == "auto" || loss == "sigmoid";
  // GRPO's losses differ, but all are judged by the same rewards.
  return is_usual || type == "grpo" ? name : str(name, " (", plain(loss), ")");
}

std::string History::judged_by() const {
  return lookup(config, "/objective/type") == "grpo" ? "reward" : "loss";
}

std::optional<Point> History::best() const {
  const Json step = lookup(summary, "/best_step");
  if (!step.is_number()) return std::nullopt;
  const Series& points = (*this)["eval/" + judged_by()];
  const auto found = std::ranges::find(points, step.get<double>(), &Point::step);
  return found == points.end() ? std::nullopt : std::optional(*found);
}

}  // namespace sluice::train
