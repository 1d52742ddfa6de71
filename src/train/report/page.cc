#include "src/train/report/page.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "sluice/core/buffer.h"
#include "sluice/core/file.h"
#include "sluice/core/text.h"
#include "src/train/report/chart.h"
#include "src/train/report/history.h"
#include "src/train/report/html.h"
#include "src/train/report/style.h"

namespace sluice::train {
namespace {

// Null if there is none, so that a page can be made of any version's files.
Json lookup(const Json& object, const std::string& pointer) {
  const Json::json_pointer path(pointer);
  return object.contains(path) ? object[path] : Json();
}

std::string plain(const Json& value) {
  return value.is_string() ? value.get<std::string>() : to_text(value);
}

Html table_row(const char* cell, const std::vector<Html>& cells) {
  Html row;
  for (const Html& content : cells) row += tag(cell, content);
  return tag("tr", row);
}

Html bar(double share, size_t color) {
  return Html::element("div", {{"class", str("bar color-", color)},
                               {"style", str("width:", format_fixed(100 * share, 1), "%")}});
}

Html heading(const std::string& name, const History& run) {
  const Json& summary = run.summary;
  std::vector<std::string> words{plain(lookup(run.config, "/model/path"))};
  if (summary.empty()) {
    words.emplace_back("still running, or killed");
  } else {
    words.push_back(str(plain(lookup(summary, "/ranks")), " rank(s) on ",
                        plain(lookup(summary, "/device_name"))));
    words.push_back(plain(lookup(summary, "/plan/precision")));
    words.push_back(plain(lookup(summary, "/status")));
  }
  return tag("h1", name) + tag("p", "note", join(words, " · "));
}

Html key_figures(const History& run) {
  Html list;
  const auto add = [&](const char* label, const std::string& value) {
    list += tag("div", tag("dt", label) + tag("dd", value));
  };
  const double seconds = run.sum("train/seconds");
  add("Steps", format_count(std::ssize(run["train/seconds"])));
  if (run.sum("train/skipped") > 0) add("Skipped", format_value(run.sum("train/skipped")));
  for (const auto& [label, name] :
       {std::pair{"Loss", "train/loss"}, {"Evaluation loss", "eval/loss"}}) {
    if (!run[name].empty()) add(label, format_value(run[name].back().value));
  }
  add("Tokens", format_value(run.sum("train/tokens")));
  if (seconds > 0) add("Tokens a second", format_value(run.sum("train/tokens") / seconds));
  add("Time in steps", seconds < 60 ? format_fixed(seconds, 1) + "s" : format_duration(seconds));
  const Json parameters = lookup(run.summary, "/parameters");
  if (parameters.is_number()) add("Parameters", format_value(parameters));
  return tag("dl", list);
}

// Those that the run's objective has.
Html objective_charts(const History& run) {
  Html all;
  for (const auto& [title, name] : {std::pair{"Reward", "reward"},
                                    {"Completion length", "length"},
                                    {"KL divergence", "kl"},
                                    {"Margin", "margin"},
                                    {"Accuracy", "accuracy"}}) {
    const Series& training = run[str("train/", name)];
    if (training.empty()) continue;
    all += line_chart(title, {{"training", training}, {"evaluation", run[str("eval/", name)]}},
                      Scale::kLinear);
  }
  return all;
}

// Where there are several.
Html reward_charts(const History& run) {
  constexpr std::string_view kRewards = "train/rewards/";
  Html all;
  int count = 0;
  for (const auto& [name, training] : run.series) {
    if (!name.starts_with(kRewards)) continue;
    const std::string own = name.substr(kRewards.size());
    all += line_chart("Reward: " + own,
                      {{"training", training}, {"evaluation", run["eval/rewards/" + own]}},
                      Scale::kLinear);
    ++count;
  }
  return count > 1 ? all : Html();
}

Html charts(const History& run) {
  return line_chart("Loss", {{"training", run["train/loss"]}, {"evaluation", run["eval/loss"]}},
                    Scale::kLinear) +
         objective_charts(run) + reward_charts(run) +
         line_chart("Gradient norm", {{"before clipping", run["train/grad_norm"]}},
                    Scale::kFromZero) +
         line_chart("Learning rate", {{"rate", run["train/lr"]}}, Scale::kFromZero) +
         line_chart("Loss scale", {{"scale", run["train/loss_scale"]}}, Scale::kLog2) +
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
  constexpr std::string_view kWaits = "wait_seconds/";
  std::vector<std::pair<std::string, double>> parts{{"Computing, and the rest", total}};
  for (const auto& [name, points] : run.series) {
    if (!name.starts_with(kWaits)) continue;
    const std::string cause = name.substr(kWaits.size());
    parts.emplace_back("Waiting for " + (labels.contains(cause) ? labels.at(cause) : cause),
                       run.sum(name));
    parts[0].second -= run.sum(name);
  }

  const auto steps = static_cast<double>(run["train/seconds"].size());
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

// "host", or "40% device + 60% host".
std::string in_shares(const Json& choice) {
  if (!choice.is_object()) return plain(choice);
  std::vector<std::string> parts;
  for (const auto& [name, share] : choice.items()) {
    if (share.is_number())
      parts.push_back(str(format_fixed(100 * share.get<double>(), 0), "% ", name));
  }
  return join(parts, " + ");
}

Html plan_of(const History& run) {
  if (!run.summary.contains("plan")) return {};
  const auto choice = [&](const char* key) {
    return in_shares(lookup(run.summary, str("/plan/", key)));
  };
  Html rows;
  for (const char* role : {"weights", "gradients", "optimizer", "activations", "overlap"}) {
    rows += table_row("td", {role, choice(role)});
  }
  return tag("figure", tag("h2", "Plan") + tag("table", rows) +
                           tag("p", "note",
                               str(choice("sweeps"), " sweep(s) of ", choice("sweep"),
                                   " micro-batch(es) of ", choice("micro_batch"), " row(s).")));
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

// A row for each member, and for each member of those that are sections.
Html settings_table(const Json& object) {
  Html rows;
  for (const auto& [name, value] : object.items()) {
    if (!value.is_object()) {
      rows += table_row("td", {name, plain(value)});
      continue;
    }
    for (const auto& [key, member] : value.items()) {
      rows += table_row("td", {str(name, ".", key), plain(member)});
    }
  }
  return tag("table", rows);
}

Html page_of(const std::string& name, const History& run) {
  // The policy forbids scripts and every fetch, should anything ever slip through unescaped.
  const Html head =
      Html::verbatim(R"(<meta charset="utf-8">)"
                     R"(<meta name="viewport" content="width=device-width, initial-scale=1">)"
                     R"(<meta http-equiv="Content-Security-Policy" )"
                     R"(content="default-src 'none'; style-src 'unsafe-inline'">)") +
      tag("title", name + " · Sluice") + tag("style", Html::verbatim(kReportStyle));

  Html body = heading(name, run) + key_figures(run);
  if (run.summary.contains("error")) body += tag("p", "error", plain(run.summary["error"]));
  body += tag("main", charts(run) + time_of_a_step(run) + memory_by_tier(run) + plan_of(run));
  for (const std::vector<Json>& lines : run.completions) body += completions_of_step(lines);
  body += tag("details", tag("summary", "Settings") + settings_table(run.config));
  return Html::verbatim("<!doctype html>\n") +
         Html::element("html", {{"lang", "en"}}, tag("head", head) + tag("body", body));
}

}  // namespace

std::filesystem::path write_report(const std::filesystem::path& output) {
  const History run = History::read(output);
  // A folder's name may be any bytes, and the page is UTF-8.
  const std::string name =
      Json::parse(to_text(std::filesystem::canonical(output).filename().string()));
  std::filesystem::path path = output / "report.html";
  replace_file(path, page_of(name, run).markup() + "\n");
  return path;
}

}  // namespace sluice::train
