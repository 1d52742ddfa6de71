#include "src/train/completion_log.h"

#include <algorithm>
#include <fstream>
#include <functional>
#include <map>
#include <string>

#include <nlohmann/json.hpp>

namespace sluice::train {
namespace {

constexpr const char* kFileName = "completions.jsonl";

// Gives each line that has a step, and where it starts.
void for_each_line(const std::filesystem::path& path,
                   const std::function<void(const Json& line, int64_t start)>& visit) {
  std::ifstream lines(path);
  int64_t start = 0;
  for (std::string text; std::getline(lines, text); start += std::ssize(text) + 1) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (line.is_object() && line.value("step", Json()).is_number()) visit(line, start);
  }
}

}  // namespace

CompletionLog::CompletionLog(const std::filesystem::path& output) : path_(output / kFileName) {}

void CompletionLog::open_at(int64_t step) {
  bytes_ = file_.emplace(path_, File::Mode::kUpdate).size();
  for_each_line(path_, [&](const Json& line, int64_t start) {
    if (line["step"] >= step) bytes_ = std::min(bytes_, start);
  });
  std::filesystem::resize_file(path_, bytes_);
  char last = '\n';
  if (bytes_ > 0) file_->read(bytes_ - 1, {&last, 1});
  if (last != '\n') file_->write(bytes_++, "\n");  // after what a crash has torn
}

void CompletionLog::add(int64_t step, const std::vector<Json>& completions) {
  if (completions.empty()) return;
  if (!file_) open_at(step);
  std::string lines;
  for (const Json& completion : completions) {
    Json line{{"step", step}};
    line.update(completion);
    lines += to_text(line) + "\n";
  }
  file_->write(bytes_, lines);
  bytes_ += std::ssize(lines);
}

std::vector<std::vector<Json>> CompletionLog::read_some(const std::filesystem::path& output,
                                                        size_t count) {
  std::vector<int64_t> steps;
  for_each_line(output / kFileName, [&](const Json& line, int64_t /*start*/) {
    if (steps.empty() || line["step"] != steps.back()) steps.push_back(line["step"]);
  });
  std::vector<std::vector<Json>> found(std::min(count, steps.size()));
  std::map<int64_t, std::vector<Json>*> chosen;
  for (size_t i = 0; i < found.size(); ++i)
    chosen[steps[i * (steps.size() - 1) / std::max<size_t>(found.size() - 1, 1)]] = &found[i];
  for_each_line(output / kFileName, [&](const Json& line, int64_t /*start*/) {
    if (const auto step = chosen.find(line["step"]); step != chosen.end())
      step->second->push_back(line);
  });
  std::erase_if(found, [](const auto& lines) { return lines.empty(); });
  return found;
}

}  // namespace sluice::train
