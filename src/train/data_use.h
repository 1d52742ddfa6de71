// How a run uses its data: what `train` and `prepare` must agree on.
#pragma once

#include <cstdint>

#include "src/data/corpus.h"
#include "src/train/config.h"
#include "src/train/model_source.h"

namespace sluice {

CorpusContext corpus_context(const Config& config, const ModelSource& source,
                             const Architecture& architecture, int64_t sequence_length);

int64_t steps_per_epoch(const Config& config, const Dataset& data);
// Of the whole run.
int64_t count_steps(const Config& config, const Dataset& data);

// An InputError if the rows of a step, which a rank reads at once, would not fit in its memory.
void require_room_for_batch(const Config& config, const Dataset& data, int teams,
                            int ranks_per_node);

// Logs how records become steps, and warns if those are very few.
void announce_data(const Corpus& corpus, const Config& config, int64_t sequence_length);

}  // namespace sluice
