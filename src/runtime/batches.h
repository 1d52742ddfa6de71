#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "sluice/dist/world.h"
#include "src/data/corpus.h"
#include "src/data/sampler.h"
#include "src/plan/plan.h"

namespace sluice::runtime {

// One of `parts` consecutive parts of `count` things, as equal as can be.
struct Share {
  Share(int64_t count, int part, int parts)
      : first(ceil_div(part * count, parts)), end(ceil_div((part + 1) * count, parts)) {}

  int64_t first;
  int64_t end;
};

// This rank's part of a global batch, which is its whole sequence-parallel group's. It may be
// empty.
struct RankBatch {
  std::vector<data::Row> rows;
  std::vector<int64_t> places;  // of each in the global batch
  int sweeps = 1;               // that all ranks take
  int64_t records = 0;          // that all ranks have
};

// A step's rows: this rank's part, and counts over all ranks.
struct GlobalBatch {
  // Collective.
  static GlobalBatch read(const data::Dataset& dataset, const std::vector<int64_t>& rows,
                          const plan::ModelLayout& model, const plan::Plan& plan, World& world);

  RankBatch mine;
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  double flops = 0;
};

// A batch's rows, dealt out among the sequence-parallel groups so that their work is equal. It
// reads only their lengths, and is the same on all ranks.
struct Division {
  struct Part {
    std::vector<int64_t> places;  // in the batch
    std::vector<int64_t> tokens;  // of each
  };

  Division(const data::Dataset& dataset, const std::vector<int64_t>& rows,
           const plan::FlopCounter& counter, int groups, int64_t most_rows);

  std::vector<Part> parts;  // by group
  double flops = 0;         // below the head
  double most_work = 0;     // of a part, in FLOPs as if all tokens were trained
  int64_t records = 0;
};

// A run's rows, and which of them make each batch.
struct TrainingData {
  data::Corpus corpus;
  data::Sampler sampler;  // of corpus.train
  int64_t global_batch;   // train.global_batch, which is the rows of an evaluation's batch too
  std::string dropped;    // on the first rank: the content of dropped.jsonl

  struct EvaluationBatch {
    size_t source;
    std::vector<int64_t> rows;
  };
  // All of corpus.eval in order. No batch has rows of two sources.
  std::vector<EvaluationBatch> evaluation_batches() const;
  // What a batch of corpus.train has of each source. Under GRPO those are the prompts' tokens.
  std::vector<int64_t> source_tokens(int64_t batch, data::RecordUse use) const;
};

// Of every row's content. It is part of the checkpoint format: the same rows must always give the
// same one. Collective.
uint64_t data_checksum(const data::Dataset& dataset, World& world);

}  // namespace sluice::runtime
