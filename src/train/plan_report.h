// A plan in words, and the `plan` command.
#pragma once

#include <string>

#include "src/model/architecture.h"
#include "src/plan/machine.h"
#include "src/train/config.h"
#include "src/train/model_source.h"

namespace sluice {

std::string describe_model(const Architecture& architecture, const ModelLayout& model);

// The batch split, the placements, the memory table and the predicted time.
std::string describe_plan(const ModelLayout& model, const Plan& plan, const Machine& machine);

// An InputError if the output's disk cannot take what the run will write, beside any swap files.
void require_disk_space(const Config& config, const ModelSource& source, const ModelLayout& model,
                        const Plan& plan, const Machine& machine, int64_t steps_done,
                        int64_t total_steps);

// Whether a save that this check has not counted on would leave room for the rest.
bool has_room_for_another_checkpoint(const Config& config, const ModelSource& source,
                                     const ModelLayout& model, int ranks);

struct PlanQuery {
  int ranks = 1;
  int nodes = 1;
  int threads_per_node = 1;
  bool as_json = false;
};

// Needs neither a GPU nor weights.
std::string report_plan(Config config, const PlanQuery& query);

}  // namespace sluice
