#include "src/runtime/step_sizes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

namespace sluice::runtime {
namespace {

// Rows that are this full on average are planned for as if they all were.
constexpr double kNearlyFull = 0.9;
// A rank measures this many in a few seconds. A longer run provides for the worst that could be.
constexpr int64_t kMostMeasuredRows = 4'000'000;
// The shares of the steps that stay within each bound but the last.
constexpr std::array kQuantiles{0.6, 0.9, 0.99};

constexpr std::array kMeasures{&plan::StepSize::rows, &plan::StepSize::tokens,
                               &plan::StepSize::longest, &plan::StepSize::largest};

void raise_to(plan::StepSize& size, const plan::StepSize& other) {
  for (const auto measure : kMeasures) size.*measure = std::max(size.*measure, other.*measure);
}

void sample_rows(const data::Dataset& dataset, plan::StepSizes& sizes) {
  constexpr int64_t kSampledTokens = 500'000;
  const data::DatasetCounts counts = dataset.counts();
  const int64_t stride = ceil_div(counts.tokens, kSampledTokens);
  double tokens = 0;
  double squares = 0;
  double trained = 0;
  for (int64_t index = 0; index < counts.rows; index += stride) {
    const data::Row row = dataset.row(index);
    trained += static_cast<double>(row.trained_tokens());
    for (const double length : row.segment_lengths) {
      tokens += length;
      squares += length * length;
    }
  }
  sizes.segment_length = squares / tokens;
  sizes.trained_share = trained / tokens;
}

struct MeasuredStep {
  plan::StepSize size;
  double most_work = 0;  // of a rank
  int64_t rows = 0;      // of all ranks
};

class StepMeter {
 public:
  StepMeter(World& world, const plan::ModelLayout& model, const plan::PlanRequest& request,
            int groups, int64_t most_rows)
      : world_(world), counter_(model), groups_(groups), most_rows_(most_rows) {
    if (!request.micro_batch) return;
    fixed_ = {request.micro_batch,
              request.micro_tokens.value_or(*request.micro_batch * model.row_length())};
  }

  // Of the first `count` batches.
  std::vector<MeasuredStep> measure(const data::Dataset& dataset,
                                    const std::function<std::vector<int64_t>(int64_t)>& rows_of,
                                    int64_t count) const {
    const int64_t each = ceil_div(count, world_.size());
    std::vector<MeasuredStep> all(each * world_.size());
    world_.together([&] {
      for (int64_t batch = world_.rank() * each;
           batch < std::min((world_.rank() + 1) * each, count); ++batch) {
        const Division division(dataset, rows_of(batch), counter_, groups_, most_rows_);
        all[batch].most_work = division.most_work;
        for (const Division::Part& part : division.parts) {
          raise_to(all[batch].size, size_of(part.tokens));
          all[batch].rows += std::ssize(part.tokens);
        }
      }
    });
    const int64_t bytes = each * int64_t{sizeof(MeasuredStep)};
    const Buffer whole{all.data(), bytes * world_.size()};
    world_.all_gather(whole, whole.slice(world_.rank() * bytes, bytes));
    all.resize(count);
    return all;
  }

 private:
  plan::StepSize size_of(std::span<const int64_t> rows) const {
    if (rows.empty()) return {};
    plan::StepSize size{std::ssize(rows), std::reduce(rows.begin(), rows.end()),
                        std::ranges::max(rows)};
    if (!fixed_) return size;
    auto next = rows.begin();
    for (const int64_t count : fixed_->cut(rows)) {
      size.largest = std::max(size.largest, std::reduce(next, next + count));
      next += count;
    }
    return size;
  }

  World& world_;
  plan::FlopCounter counter_;
  int groups_;
  int64_t most_rows_;
  std::optional<plan::BatchSplit> fixed_;  // by train.micro_batch
};

// Of each measure by itself.
std::vector<plan::StepSize> quantiles_of(std::vector<MeasuredStep> steps) {
  std::vector<plan::StepSize> bounds(kQuantiles.size() + 1);
  for (const auto measure : kMeasures) {
    std::ranges::sort(steps, {}, [&](const MeasuredStep& it) { return it.size.*measure; });
    for (size_t i = 0; i < bounds.size(); ++i) {
      const double share = i < kQuantiles.size() ? kQuantiles.at(i) : 1;
      bounds[i].*measure =
          steps[std::lround(share * static_cast<double>(steps.size() - 1))].size.*measure;
    }
  }
  return bounds;
}

// For StepSizes::busiest_work. An epoch's short last step counts as that share of one.
double busiest_work(std::span<const MeasuredStep> steps, int64_t full_rows,
                    const plan::ModelLayout& model, const plan::StepSizes& sizes) {
  double work = 0;
  double full_steps = 0;
  for (const MeasuredStep& step : steps) {
    work += step.most_work;
    full_steps += static_cast<double>(step.rows) / static_cast<double>(full_rows);
  }
  const plan::FlopCounter counter(model);
  const auto length = narrow<int32_t>(std::lround(sizes.segment_length));
  const double per_token = (counter.below_head({&length, 1}) + counter.of_head(length)) / length;
  return work / full_steps / (per_token * static_cast<double>(sizes.usual.tokens));
}

}  // namespace

plan::StepSizes measure_steps(World& world, const TrainingData& data, int64_t batches,
                              const plan::ModelLayout& model, const plan::PlanRequest& request,
                              int ranks) {
  plan::StepSizes sizes = plan::StepSizes::of_full_rows(model, request.global_batch, ranks);
  const data::Dataset& train = *data.corpus.train;
  const data::DatasetCounts counts = train.counts();
  world.together([&] { sample_rows(train, sizes); });
  const int64_t mean_row = ceil_div(counts.tokens, counts.rows);
  if (static_cast<double>(mean_row) >= kNearlyFull * static_cast<double>(model.row_length()))
    return sizes;

  // A rank with short rows takes more of them, unless the user counts in rows.
  const int groups = ranks / model.sequence_parallel;
  const int64_t full_rows = std::min(request.global_batch, counts.rows);
  const int64_t rows = ceil_div(full_rows, groups);
  if (!request.micro_batch) sizes.most_rows = std::min(2 * sizes.most_rows, request.global_batch);
  sizes.has_full_rows = false;
  sizes.usual = {rows, rows * mean_row, mean_row,
                 request.micro_batch ? std::min(rows, *request.micro_batch) * mean_row : 0};

  const StepMeter meter(world, model, request, groups, sizes.most_rows);
  const int64_t measured =
      std::clamp<int64_t>(kMostMeasuredRows * world.size() / request.global_batch, 1, batches);
  const std::vector<MeasuredStep> steps =
      meter.measure(train, [&](int64_t batch) { return data.sampler.batch(batch); }, measured);
  sizes.bounds = quantiles_of(steps);
  sizes.busiest_work = busiest_work(steps, full_rows, model, sizes);
  plan::StepSize& most = sizes.bounds.back();
  if (measured < batches) {
    const int64_t longest = counts.longest_row;
    raise_to(most, {sizes.most_rows, sizes.most_rows * longest, longest,
                    request.micro_batch.value_or(0) * longest});
  }
  if (const data::Dataset* eval = data.corpus.eval.get()) {
    const auto all = data.evaluation_batches();
    const auto rows_of = [&](int64_t batch) { return all[batch].rows; };
    sizes.evaluation = quantiles_of(meter.measure(*eval, rows_of, std::ssize(all))).back();
  }
  return sizes;
}

}  // namespace sluice::runtime
