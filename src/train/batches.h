#pragma once

#include <cstdint>
#include <vector>

#include "sluice/dist/world.h"
#include "src/data/dataset.h"
#include "src/engine/engine.h"

namespace sluice {

// One of `parts` consecutive parts of `count` things, as equal as can be.
struct Share {
  Share(int64_t count, int part, int parts)
      : first(ceil_div(part * count, parts)), end(ceil_div((part + 1) * count, parts)) {}

  int64_t first;
  int64_t end;
};

// A step's rows: this rank's part, and counts over all ranks.
struct GlobalBatch {
  // Each team takes a Share of `rows`. Collective.
  static GlobalBatch read(const Dataset& dataset, const std::vector<int64_t>& rows,
                          const ModelLayout& model, World& world);

  RankBatch mine;
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  double flops = 0;
};

}  // namespace sluice
