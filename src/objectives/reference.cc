#include "src/objectives/reference.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "core/progress.h"
#include "sluice/core/log.h"
#include "src/checkpoint/checksum.h"
#include "src/runtime/first_rank.h"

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

Reference::Reference(runtime::ModelRunner& runner, const runtime::TrainingData& data,
                     const ObjectiveConfig& config, Ask ask, std::string settings)
    : runner_(runner),
      data_(data),
      config_(config),
      ask_(std::move(ask)),
      settings_(std::move(settings)) {}

void Reference::prepare(const Algorithm::ResumeContext& context) {
  if (!config_.has_reference() || config_.mixup_alpha > 0) return;
  const std::vector<Gap> gaps = open_tables(context);
  if (gaps.empty()) return;
  log::info("Computing the reference's log-probabilities for ", format_count(std::ssize(gaps)),
            " batch(es), once");
  const bool has_moved = context.checkpoint && !runner_.model().options.lora.starts_as_base();
  if (has_moved) runner_.load_initial();
  fill(gaps, context);
  if (has_moved) runner_.load_weights(context.checkpoint);
}

std::vector<double> Reference::of(const data::Dataset& dataset, const Rows& rows) const {
  if (!config_.has_reference()) return std::vector<double>(2 * rows.size());
  if (config_.mixup_alpha > 0) return ask_(dataset, rows);
  const Table& table = tables_.at(&dataset);
  check(table.has(rows), "a row has no reference");
  std::vector<double> found;
  for (const int64_t row : rows)
    found.insert(found.end(), {table.values[2 * row], table.values[(2 * row) + 1]});
  return found;
}

Reference::Table Reference::open_table(const data::Dataset& dataset,
                                       const std::filesystem::path& output) const {
  Table table{.values = std::vector(2 * dataset.counts().rows, kNotSet)};
  const runtime::LoadedModel& model = runner_.model();
  const std::string& base = runner_.base_digest();
  const uint64_t data = runtime::data_checksum(dataset, runner_.world());
  const std::string saved = runner_.world().on_first_rank([&] {
    const std::string all_else =
        str(data, model.layout().precision_name(), to_text(model.origin.config), base, settings_,
            model.start ? model.start->checksum : "");
    table.path = output / "reference" / model.weights.checksum(all_else);
    return read_sealed(table.path, narrow<int64_t>(std::span(table.values).size_bytes()));
  });
  std::memcpy(table.values.data(), saved.data(), saved.size());
  return table;
}

std::vector<Reference::Gap> Reference::open_tables(const Algorithm::ResumeContext& context) {
  std::vector<Gap> gaps;
  // A mixture takes some rows again before it has taken all, and those are not asked for twice.
  const auto need = [&](const data::Dataset& dataset, int64_t batches, const auto& rows_of) {
    const Table& table = tables_[&dataset] = open_table(dataset, context.output);
    std::vector<bool> is_seen(dataset.counts().rows);
    for (int64_t batch = 0, unseen = std::ssize(is_seen); batch < batches && unseen > 0; ++batch) {
      Rows rows = rows_of(batch);
      std::erase_if(rows, [&](int64_t row) {
        const bool was_seen = is_seen[row];
        is_seen[row] = true;
        return was_seen;
      });
      unseen -= std::ssize(rows);
      if (!table.has(rows)) gaps.push_back({&dataset, std::move(rows)});
    }
  };
  if (context.batches > 0) {
    need(*data_.corpus.train, context.batches, [&](int64_t i) { return data_.sampler.batch(i); });
  }
  if (data_.corpus.eval) {
    const auto batches = data_.evaluation_batches();
    need(*data_.corpus.eval, std::ssize(batches), [&](int64_t i) { return batches[i].rows; });
  }
  return gaps;
}

void Reference::fill(const std::vector<Gap>& gaps, const Algorithm::ResumeContext& context) {
  constexpr double kSecondsBetweenSaves = 60;
  double saved = seconds_now();
  const log::LiveText live;
  for (size_t done = 0; done < gaps.size();) {
    const bool is_live =
        live.show(str("Asking the reference: batch ", done + 1, " of ", gaps.size()));
    runner_.note("computing the reference's log-probabilities");
    const Gap& gap = gaps[done++];
    Table& table = tables_.at(gap.dataset);
    table.set(gap.rows, ask_(*gap.dataset, gap.rows));
    const bool stops = context.should_stop && context.should_stop();
    const bool ends_table = stops || done == gaps.size() || gaps[done].dataset != gap.dataset;
    runtime::on_first_rank(runner_.world(), [&] {
      const bool overdue = seconds_now() - saved > kSecondsBetweenSaves;
      if (overdue && !is_live) log::info("  ", format_count(narrow<int64_t>(done)), " done");
      if (overdue) saved = seconds_now();
      if (context.may_write && (overdue || ends_table)) table.save();
    });
    if (stops) return;
  }
}

bool Reference::Table::has(const Rows& rows) const {
  return std::ranges::none_of(rows, [&](int64_t row) { return values.at(2 * row) == kNotSet; });
}

void Reference::Table::set(const Rows& rows, std::span<const double> found) {
  for (size_t i = 0; i < rows.size(); ++i) std::copy_n(&found[2 * i], 2, &values.at(2 * rows[i]));
}

void Reference::Table::save() const {
  std::string content(values.size() * sizeof(double), '\0');
  std::memcpy(content.data(), values.data(), content.size());
  std::filesystem::create_directories(path.parent_path());
  replace_file(path, sealed(content));
}

}  // namespace sluice::objectives
