#include "src/objectives/reference_table.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "sluice/core/log.h"
#include "src/checkpoint/checksum.h"

namespace sluice::objectives {
namespace {

constexpr double kNotSet = 1;

std::string sealed(const std::string& content) {
  return content + checkpoint::Checksum::to_hex(checkpoint::Checksum::of(content));
}

// Empty unless the file holds `bytes` and their checksum.
std::string read_sealed(const std::filesystem::path& path, int64_t bytes) {
  if (!std::filesystem::exists(path)) return "";
  const File file(path, File::Mode::kRead);
  std::string text(std::min(file.size(), bytes + kKiB), '\0');
  file.read(0, {text.data(), std::ssize(text)});
  std::string content = text.substr(0, bytes);
  if (std::ssize(content) == bytes && sealed(content) == text) return content;
  log::warning(path, " is damaged, so its log-probabilities are computed again");
  return "";
}

}  // namespace

ReferenceTable::ReferenceTable(runtime::ModelRunner& runner, const data::Dataset& pairs,
                               const std::filesystem::path& output)
    : values_(2 * pairs.counts().rows, kNotSet) {
  const runtime::LoadedModel& model = runner.model();
  const std::string& base = runner.base_digest();
  const uint64_t data = runtime::data_checksum(pairs, runner.world());
  const std::string saved = runner.world().on_first_rank([&] {
    const std::string all_else =
        str(data, model.layout().precision_name(), to_text(model.origin.config), base);
    path_ = output / "reference" / model.weights.checksum(all_else);
    return read_sealed(path_, narrow<int64_t>(std::span(values_).size_bytes()));
  });
  std::memcpy(values_.data(), saved.data(), saved.size());
}

bool ReferenceTable::has(std::span<const int64_t> rows) const {
  return std::ranges::none_of(rows, [&](int64_t row) { return values_.at(2 * row) == kNotSet; });
}

std::vector<double> ReferenceTable::at(std::span<const int64_t> rows) const {
  check(has(rows), "a pair has no reference");
  std::vector<double> found;
  for (const int64_t row : rows)
    found.insert(found.end(), {values_[2 * row], values_[(2 * row) + 1]});
  return found;
}

void ReferenceTable::set(std::span<const int64_t> rows, std::span<const double> values) {
  for (size_t i = 0; i < rows.size(); ++i) std::copy_n(&values[2 * i], 2, &values_.at(2 * rows[i]));
}

void ReferenceTable::save() const {
  std::string content(values_.size() * sizeof(double), '\0');
  std::memcpy(content.data(), values_.data(), content.size());
  std::filesystem::create_directories(path_.parent_path());
  replace_file(path_, sealed(content));
}

}  // namespace sluice::objectives
