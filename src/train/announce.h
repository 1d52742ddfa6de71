// What a run says of itself before it starts.
#pragma once

#include <cstdint>
#include <string>

#include "src/train/setup.h"

namespace sluice::train {

std::string describe_model(const models::Architecture& architecture,
                           const plan::ModelLayout& model);
std::string describe_weights(const config::Config& config, const runtime::ModelSource& source);
// The batch split, the placements, the memory table and the predicted time.
std::string describe_plan(const plan::ModelLayout& model, const plan::Plan& plan,
                          const plan::Machine& machine);

void warn_of_idle_ranks(const plan::ModelLayout& model, int ranks, int64_t global_batch);

// Logs how records become steps, and warns if those are very few.
void announce_data(const data::Corpus& corpus, const config::Config& config,
                   int64_t sequence_length);
// Logs all of that.
void announce(const Setup& setup, const Device& device, int64_t steps_done);

}  // namespace sluice::train
