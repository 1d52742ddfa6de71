#pragma once

#include <string>

#include "src/plan/machine.h"
#include "src/plan/plan.h"

namespace sluice::plan {

struct StepTime {
  double seconds = 0;
  std::string limit;         // in words, such as "compute" or "the network"
  double network_bytes = 0;  // that a rank receives from other nodes
};

// A prediction from the rates. Each pass takes as long as its busiest resource, and the update is
// hidden as far as the overlap mode allows.
StepTime predict_step_time(const ModelLayout& model, const Plan& plan, const Machine& machine);

// For one token.
double seconds_of(const Cost& cost, const Rates& rates);

// A cost in that block, for the mean token of the data instead of a trained one in a full row.
Cost on_usual_data(Cost cost, const ModelLayout& model, size_t block, const StepSizes& data);

}  // namespace sluice::plan
