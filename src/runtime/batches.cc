#include "src/runtime/batches.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "src/checkpoint/checksum.h"

namespace sluice::runtime {

Division::Division(const data::Dataset& dataset, const std::vector<int64_t>& rows,
                   const plan::FlopCounter& counter, int groups, int64_t most_rows) {
  std::vector<int64_t> tokens;
  std::vector<double> work;
  for (const int64_t row : rows) {
    const std::vector<int32_t> lengths = dataset.segment_lengths(row);
    const double below_head = counter.below_head(lengths);
    flops += below_head;
    records += std::ssize(lengths);
    tokens.push_back(std::reduce(lengths.begin(), lengths.end(), int64_t{0}));
    work.push_back(below_head + counter.of_head(tokens.back()));
  }
  for (std::vector<int64_t>& places : plan::share_rows(work, groups, most_rows)) {
    Part& part = parts.emplace_back(std::move(places));
    double sum = 0;
    for (const int64_t place : part.places) {
      part.tokens.push_back(tokens[place]);
      sum += work[place];
    }
    most_work = std::max(most_work, sum);
  }
}

GlobalBatch GlobalBatch::read(const data::Dataset& dataset, const std::vector<int64_t>& rows,
                              const plan::ModelLayout& model, const plan::Plan& plan,
                              World& world) {
  const plan::FlopCounter counter(model);
  const int members = model.sequence_parallel;
  const Division division(dataset, rows, counter, world.size() / members, plan.data.most_rows);
  GlobalBatch batch{.mine = {.places = division.parts[world.rank() / members].places,
                             .records = division.records},
                    .rows = std::ssize(rows)};
  for (const auto& [places, tokens] : division.parts) {
    batch.tokens += std::reduce(tokens.begin(), tokens.end());
    const int64_t sweeps = ceil_div(std::ssize(plan.split.cut(tokens)), plan.split.sweep);
    batch.mine.sweeps = std::max(batch.mine.sweeps, narrow<int>(sweeps));
  }

  double trained = 0;
  for (const int64_t place : batch.mine.places) {
    trained += static_cast<double>(
        batch.mine.rows.emplace_back(dataset.row(rows[place])).trained_tokens());
  }
  if (world.rank() % members > 0) trained = 0;  // a group's first member speaks for it
  world.all_reduce({&trained, 1}, Reduction::kSum);
  batch.trained_tokens = static_cast<int64_t>(trained);
  batch.flops = division.flops + counter.of_head(batch.trained_tokens);
  return batch;
}

std::vector<TrainingData::EvaluationBatch> TrainingData::evaluation_batches() const {
  std::vector<EvaluationBatch> batches;
  const std::vector<int64_t> counts = corpus.eval->source_rows();
  int64_t row = 0;
  for (size_t source = 0; source < counts.size(); ++source) {
    for (int64_t i = 0; i < counts[source]; ++i) {
      if (i % global_batch == 0) batches.push_back({source});
      batches.back().rows.push_back(row++);
    }
  }
  return batches;
}

std::vector<int64_t> TrainingData::source_tokens(int64_t batch, data::RecordUse use) const {
  std::vector<int64_t> ends = corpus.train->source_rows();
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<int64_t> tokens(ends.size());
  for (const int64_t row : sampler.batch(batch)) {
    std::vector<int32_t> lengths = corpus.train->segment_lengths(row);
    if (use == data::RecordUse::kPrompts || use == data::RecordUse::kVerdicts) lengths.resize(1);
    tokens[std::ranges::upper_bound(ends, row) - ends.begin()] +=
        std::reduce(lengths.begin(), lengths.end(), int64_t{0});
  }
  return tokens;
}

// The sum of a checksum for each row, so that the ranks can share the reading.
uint64_t data_checksum(const data::Dataset& dataset, World& world) {
  const Share share(dataset.counts().rows, world.rank(), world.size());
  uint64_t sum = 0;
  world.together([&] {
    for (int64_t index = share.first; index < share.end; ++index) {
      data::Row row = dataset.row(index);
      checkpoint::Checksum checksum;
      checksum.add({&index, 1, DType::kInt64});
      for (std::vector<int32_t>* part : {&row.tokens, &row.targets, &row.segment_lengths}) {
        checksum.add({part->data(), std::ssize(*part), DType::kInt32});
      }
      // The first line has the images' checksums. Where they lie does not matter.
      for (auto& [segment, text] : row.attachments) {
        checksum.add({text.data(), narrow<int64_t>(std::min(text.find('\n'), text.size()))});
      }
      sum += checksum.value();
    }
  });
  uint64_t total = 0;
  for (const uint64_t part : world.all_gather(sum)) total += part;
  return total;
}

}  // namespace sluice::runtime
