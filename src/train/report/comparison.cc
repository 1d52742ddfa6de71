#include "src/train/report/comparison.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <iterator>
#include <optional>
#include <set>
#include <string>

#include "sluice/core/text.h"
#include "src/train/report/chart.h"
#include "src/train/report/parts.h"

namespace sluice::train {
namespace {

struct ComparedRun {
  const History* history;
  std::string name;
  size_t color;
};
using ComparedRuns = std::vector<ComparedRun>;

// The end of each folder's path, with as many names as it takes to tell all of them apart.
std::vector<std::string> distinct_names(const std::vector<History>& runs) {
  for (int names = 1;; ++names) {
    std::vector<std::string> ends;
    bool are_whole = true;
    for (const History& run : runs) {
      const std::filesystem::path path = run.folder.relative_path();
      const auto first = std::ranges::prev(path.end(), names, path.begin());
      std::filesystem::path end;
      for (auto name = first; name != path.end(); ++name) end /= *name;
      ends.push_back(valid_utf8(end));
      are_whole = are_whole && first == path.begin();
    }
    if (are_whole || std::set(ends.begin(), ends.end()).size() == ends.size()) return ends;
  }
}

// A table with a column for each run. It leaves out the rows that no run has a value for.
class TableByRun {
 public:
  explicit TableByRun(const ComparedRuns& runs) : runs_(runs) {
    std::vector<Html> cells{""};
    for (const ComparedRun& run : runs) cells.push_back(swatch(run.color) + run.name);
    rows_ = table_row("th", cells);
  }

  void add(const std::string& label, const std::function<std::string(const History&)>& value_of) {
    std::vector<Html> cells{label};
    bool has_value = false;
    for (const ComparedRun& run : runs_) {
      const std::string value = value_of(*run.history);
      has_value = has_value || !value.empty();
      cells.push_back(tag("div", value.empty() ? "–" : value));
    }
    if (has_value) rows_ += table_row("td", cells);
  }

  Html figure(const char* title, const Html& below = {}) const {
    return tag("figure", "by-run", tag("h2", title) + tag("table", rows_) + below);
  }

 private:
  const ComparedRuns& runs_;
  Html rows_;
};

// "2.9 → 2.1", if it was measured before the first step too.
std::string course_of(const Series& points) {
  if (points.empty()) return "";
  const bool has_start = points.size() > 1 && points.front().step == 0;
  return (has_start ? format_value(points.front().value) + " → " : "") +
         format_value(points.back().value);
}

Html results_by_run(const ComparedRuns& runs) {
  TableByRun table(runs);
  table.add("Objective", &History::objective);
  table.add("Status", &History::status);
  table.add("Steps", [](const History& run) { return format_count(run.steps()); });
  table.add("Last training loss", [](const History& run) { return course_of(run["train/loss"]); });
  for (const auto& [title, name] : kObjectiveFigures) {
    table.add(str(title, " in evaluation"),
              [key = str("eval/", name)](const History& run) { return course_of(run[key]); });
  }
  table.add("Best evaluation", [](const History& run) {
    const std::optional<Point> best = run.best();
    if (!best) return std::string();
    return str(run.judged_by(), " ", format_value(best->value), " at step ",
               format_value(best->step));
  });
  table.add("Exported step", [](const History& run) {
    const Json step = lookup(run.summary, "/exported_step");
    return step.is_number() ? format_value(step) : "";
  });
  table.add("Tokens", [](const History& run) { return format_value(run.sum("train/tokens")); });
  table.add("Tokens a second", [](const History& run) {
    const double seconds = run.sum("train/seconds");
    return seconds > 0 ? format_value(run.sum("train/tokens") / seconds) : "";
  });
  table.add("Time in steps",
            [](const History& run) { return format_seconds(run.sum("train/seconds")); });
  return table.figure("Results",
                      tag("p", "note", "An arrow leads from step 0 to the last evaluation."));
}

Html differing_settings(const ComparedRuns& runs) {
  Json keys = Json::object();
  for (const ComparedRun& run : runs) keys.update(dotted_settings(run.history->config));
  keys.erase("output");

  TableByRun table(runs);
  bool any_differs = false;
  for (const auto& setting : keys.items()) {
    const auto value_in = [&](const History& run) {
      const Json value = dotted_settings(run.config).value(setting.key(), Json());
      return value.is_null() ? "" : plain(value);
    };
    const std::string first = value_in(*runs.front().history);
    if (std::ranges::all_of(runs, [&](const auto& it) { return value_in(*it.history) == first; })) {
      continue;
    }
    table.add(setting.key(), value_in);
    any_differs = true;
  }
  return any_differs ? table.figure("Settings that differ")
                     : tag("p", "note", "The runs have the same settings.");
}

// Nothing, if no run has that series.
Html overlaid(const std::string& title, const ComparedRuns& runs, const std::string& series,
              Scale scale = Scale::kLinear) {
  std::vector<Curve> curves;
  for (const auto& [run, name, color] : runs) {
    if ((*run)[series].empty()) continue;
    const bool is_judged = series == "eval/" + run->judged_by();
    curves.push_back({name, (*run)[series], color, is_judged ? run->best() : std::nullopt});
  }
  return curves.empty() ? Html() : line_chart(title, curves, scale);
}

Html objective_sections(const ComparedRuns& runs) {
  Html sections;
  std::set<std::string> shown;
  for (const ComparedRun& first : runs) {
    const std::string objective = first.history->objective();
    if (!shown.insert(objective).second) continue;
    ComparedRuns alike;
    std::ranges::copy_if(runs, std::back_inserter(alike),
                         [&](const auto& run) { return run.history->objective() == objective; });
    Html all;
    for (const auto& [title, name] : kObjectiveFigures) {
      all += overlaid(str(title, " in training"), alike, str("train/", name));
      all += overlaid(str(title, " in evaluation"), alike, str("eval/", name));
    }
    for (const auto& [title, group] : kSourceFigures) {
      std::set<std::string> sources;
      for (const ComparedRun& run : alike) {
        for (const std::string& source : run.history->members(group)) sources.insert(source);
      }
      for (const std::string& source : sources) {
        all += overlaid(str(title, " on ", source), alike, str(group, "/", source));
      }
    }
    sections += tag("section", tag("h2", "Objective: " + objective) + tag("div", "charts", all));
  }
  return sections;
}

}  // namespace

Html comparison_page(const std::vector<History>& runs) {
  const std::vector<std::string> names = distinct_names(runs);
  ComparedRuns all;
  for (size_t i = 0; i < runs.size(); ++i) all.push_back({&runs[i], names[i], i});

  const Html of_any_objective =
      overlaid("Gradient norm", all, "train/grad_norm", Scale::kFromZero) +
      overlaid("Learning rate", all, "train/lr", Scale::kFromZero) +
      overlaid("Tokens a second", all, "train/tokens_per_second", Scale::kFromZero);
  const std::string title = str(runs.size(), " runs compared");
  return document(
      title, tag("h1", title) + results_by_run(all) + differing_settings(all) +
                 objective_sections(all) +
                 tag("section", tag("h2", "All runs") + tag("div", "charts", of_any_objective)));
}

}  // namespace sluice::train
