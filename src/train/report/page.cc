#include "src/train/report/page.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "sluice/core/buffer.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/text.h"
#include "src/train/report/chart.h"
#include "src/train/report/comparison.h"
#include "src/train/report/history.h"
#include "src/train/report/html.h"
#include "src/train/report/parts.h"

namespace sluice::train {
namespace {

Html bar(double share, size_t color) {
  return Html::element("div", {{"class", "bar " + color_classes(color)},
                               {"style", str("width:", format_fixed(100 * share, 1), "%")}});
}

std::string counted(const Json& count, const char* one, const char* several) {
  return str(plain(count), " ", count == 1 ? one : several);
}

Html heading(const std::string& name, const History& run) {
  const Json& summary = run.summary;
  std::vector<std::string> words{plain(lookup(run.config, "/model/path"))};
  if (!summary.empty()) {
    words.push_back(str(counted(lookup(summary, "/ranks"), "rank", "ranks"), " on ",
                        plain(lookup(summary, "/device_name"))));
    words.push_back(plain(lookup(summary, "/plan/precision")));
  }
  words.push_back(run.status());
  return tag("h1", name) + tag("p", "note", join(words, " · "));
}

Html key_figures(const History& run) {
  Html list;
  const auto add = [&](const char* label, const std::string& value) {
    list += tag("div", tag("dt", label) + tag("dd", value));
  };
  const double seconds = run.sum("train/seconds");
  add("Steps", format_count(run.steps()));
  if (!run["train/epoch"].empty()) add("Epoch", format_fixed(run["train/epoch"].back().value, 2));
  if (run.sum("train/skipped") > 0) add("Skipped", format_value(run.sum("train/skipped")));
  for (const auto& [label, name] : {Figure{"Loss", "train/loss"},
                                    {"Evaluation loss", "eval/loss"},
                                    {"Evaluation reward", "eval/reward"}}) {
    if (!run[name].empty()) add(label, format_value(run[name].back().value));
  }
  for (const auto& [label, key] :
       {Figure{"Best step", "/best_step"}, {"Exported step", "/exported_step"}}) {
    if (const Json step = lookup(run.summary, key); step.is_number())
      add(label, format_value(step));
  }
  add("Tokens", format_value(run.sum("train/tokens")));
  if (seconds > 0) add("Tokens a second", format_value(run.sum("train/tokens") / seconds));
  add("Time in steps", format_seconds(seconds));
  const Json parameters = lookup(run.summary, "/parameters");
  if (parameters.is_number()) add("Parameters", format_value(parameters));
  return tag("dl", list);
}

Html objective_chart(const History& run, const std::string& title, const std::string& name) {
  const std::optional<Point> best = name == run.judged_by() ? run.best() : std::nullopt;
  return line_chart(
      title, {{"training", run["train/" + name]}, {"evaluation", run["eval/" + name], 1, best}},
      Scale::kLinear);
}

// The loss, the figures that the run's objective has beside it, and each reward if it has several.
Html objective_charts(const History& run) {
  Html all;
  for (const auto& [title, name] : kObjectiveFigures) {
    const bool has_it = !run[str("train/", name)].empty() || !run[str("eval/", name)].empty();
    if (has_it || name == std::string_view("loss")) all += objective_chart(run, title, name);
  }
  if (const std::vector<std::string> rewards = run.members("train/rewards"); rewards.size() > 1) {
    for (const std::string& name : rewards) {
      all += objective_chart(run, "Reward: " + name, "rewards/" + name);
    }
  }
  return all;
}

Html source_charts(const History& run) {
  Html all;
  for (const auto& [title, group] : kSourceFigures) {
    std::vector<Curve> curves;
    for (const std::string& source : run.members(group)) {
      curves.push_back({source, run[str(group, "/", source)], curves.size()});
    }
    if (!curves.empty()) all += line_chart(str(title, " by source"), curves, Scale::kLinear);
  }
  return all;
}

Html tokens_by_source(const History& run) {
  const std::vector<std::string> sources = run.members("source_tokens");
  double total = 0;
  for (const std::string& source : sources) total += run.sum("source_tokens/" + source);
  if (total <= 0) return {};
  Html rows;
  for (size_t color = 0; const std::string& source : sources) {
    const double tokens = run.sum("source_tokens/" + source);
    rows +=
        table_row("td", {source, format_value(tokens), format_fixed(100 * tokens / total, 0) + "%",
                         bar(tokens / total, color++)});
  }
  return tag("figure", "sources", tag("h2", "Tokens by source") + tag("table", rows));
}

Html charts(const History& run) {
  // Only fp16 scales the loss.
  const Series& scales = run["train/loss_scale"];
  const bool is_scaled = std::ranges::any_of(scales, [](const Point& it) { return it.value != 1; });
  return objective_charts(run) + source_charts(run) + tokens_by_source(run) +
         line_chart("Gradient norm", {{"before clipping", run["train/grad_norm"]}},
                    Scale::kFromZero) +
         line_chart("Learning rate", {{"rate", run["train/lr"]}}, Scale::kFromZero) +
         (is_scaled ? line_chart("Loss scale", {{"scale", scales}}, Scale::kLog2) : Html()) +
         line_chart("Throughput", {{"tokens a second", run["train/tokens_per_second"]}},
                    Scale::kFromZero);
}

Html time_of_a_step(const History& run) {
  const Html title = tag("h2", "Where a step's time goes");
  const double total = run.sum("train/seconds");
  if (total <= 0) return tag("figure", title + tag("p", "note", "No step has ended."));

  const std::map<std::string, std::string> labels{{"weights", "weights from the host"},
                                                  {"update", "the update"},
                                                  {"disk", "the disk"},
                                                  {"ranks", "other ranks"},
                                                  {"copies", "copies"}};
  std::vector<std::pair<std::string, double>> parts{{"Computing, and the rest", total}};
  for (const std::string& cause : run.members("wait_seconds")) {
    const double seconds = run.sum("wait_seconds/" + cause);
    parts.emplace_back("Waiting for " + (labels.contains(cause) ? labels.at(cause) : cause),
                       seconds);
    parts[0].second -= seconds;
  }

  const auto steps = static_cast<double>(run.steps());
  const auto in_a_step = [&](double seconds) {
    return format_fixed(1e3 * seconds / steps, 1) + " ms";
  };
  Html rows;
  for (size_t i = 0; i < parts.size(); ++i) {
    const double seconds = std::max(0.0, parts[i].second);
    rows += table_row(
        "td", {parts[i].first, in_a_step(seconds), format_fixed(100 * seconds / total, 0) + "%",
               bar(seconds / total, i == 0 ? 0 : 1)});
  }
  return tag("figure", title + tag("table", rows) +
                           tag("p", "note",
                               str("The mean step on rank 0 takes ", in_a_step(total),
                                   ", without evaluating and saving.")));
}

Html memory_by_tier(const History& run) {
  const Html title = tag("h2", "Memory by tier");
  if (!run.summary.contains("peak_bytes")) {
    return tag("figure", title + tag("p", "note", "It is recorded when a job ends."));
  }
  const auto bytes = [&](const char* kind, Tier tier) {
    const Json count = lookup(run.summary, str("/", kind, "/", name_of(tier)));
    return count.is_number_integer() ? count.get<int64_t>() : 0;
  };
  int64_t most = 1;
  for (const Tier tier : kTiers) most = std::max(most, bytes("peak_bytes", tier));

  Html rows = table_row("th", {"Tier", "Predicted", "Peak", ""});
  for (const Tier tier : kTiers) {
    const int64_t peak = bytes("peak_bytes", tier);
    rows += table_row(
        "td", {str(name_of(tier)), format_bytes(bytes("predicted_bytes", tier)), format_bytes(peak),
               bar(static_cast<double>(peak) / static_cast<double>(most), 0)});
  }
  return tag("figure", title + tag("table", rows) +
                           tag("p", "note", "Of the fullest rank, in the last job."));
}

Html plan_of(const History& run) {
  if (!run.summary.contains("plan")) return {};
  const auto choice = [&](const char* key) { return lookup(run.summary, str("/plan/", key)); };
  Html rows;
  for (const char* role : {"weights", "gradients", "optimizer", "activations", "overlap"}) {
    rows += table_row("td", {role, in_shares(choice(role))});
  }
  const std::string split = str(counted(choice("sweeps"), "sweep", "sweeps"), " of ",
                                counted(choice("sweep"), "micro-batch", "micro-batches"), " of ",
                                counted(choice("micro_batch"), "row", "rows"), ".");
  return tag("figure", tag("h2", "Plan") + tag("table", rows) + tag("p", "note", split));
}

Html completions_of_step(const std::vector<Json>& lines) {
  const auto text = [](const Json& line, const char* key) {
    return tag("pre", plain(line.value(key, Json(""))));
  };
  const auto number = [](const Json& value) {
    return value.is_number() ? format_value(value) : "";
  };
  Html rows = table_row("th", {"Completion", "Reward", "Advantage"});
  Json prompt;
  for (const Json& line : lines) {
    if (const Json own = line.value("prompt", Json()); std::exchange(prompt, own) != own)
      rows += tag("tr", Html::element("th", {{"colspan", "3"}}, text(line, "prompt")));
    rows += table_row("td", {text(line, "completion"), number(lookup(line, "/reward")),
                             number(lookup(line, "/advantage"))});
  }
  return tag(
      "details", "completions",
      tag("summary", "Completions at step " + plain(lines.front()["step"])) + tag("table", rows));
}

Html settings_table(const History& run) {
  const Json settings = dotted_settings(run.config);
  Html rows;
  for (const auto& [key, value] : settings.items()) rows += table_row("td", {key, plain(value)});
  return tag("table", "settings", rows);
}

Html page_of(const History& run) {
  const std::string name = valid_utf8(run.folder.filename());
  Html body = heading(name, run) + key_figures(run);
  if (run.summary.contains("error")) body += tag("p", "error", plain(run.summary["error"]));
  body +=
      tag("div", "charts", charts(run) + time_of_a_step(run) + memory_by_tier(run) + plan_of(run));
  for (const std::vector<Json>& lines : run.completions) body += completions_of_step(lines);
  body += tag("details", tag("summary", "Settings") + settings_table(run));
  return document(name, body);
}

}  // namespace

std::filesystem::path write_report(const std::vector<std::filesystem::path>& outputs,
                                   const std::optional<std::filesystem::path>& file) {
  std::vector<History> runs;
  runs.reserve(outputs.size());
  for (const std::filesystem::path& output : outputs) runs.push_back(History::read(output));
  const bool compares = runs.size() > 1;
  std::filesystem::path path =
      file.value_or(compares ? "comparison.html" : outputs.at(0) / "report.html");
  if (!path.has_filename() || std::filesystem::is_directory(path)) {
    throw InputError(path, " is a folder; expected a name for the page, such as report.html");
  }
  if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path());
  replace_file(path, (compares ? comparison_page(runs) : page_of(runs[0])).markup() + "\n");
  return path;
}

}  // namespace sluice::train
