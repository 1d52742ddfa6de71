// The device memory in which units are whole while they are in use.
//
// A sweep is a sequence of phases: each block's forward, the head, then each block's backward. A
// unit leases a range of the workspace for some of them. Ranges are assigned before the run, and
// leases that never meet share bytes, so the workspace is about two blocks large.
#pragma once

#include <cstdint>
#include <vector>

#include "src/plan/memory.h"
#include "src/plan/plan.h"

namespace sluice::plan {

class Phases {
 public:
  explicit Phases(const ModelLayout& model) : head_(narrow<int>(model.blocks.size()) - 1) {}

  int head() const { return head_; }
  int count() const { return (2 * head_) + 1; }
  int block(int phase) const { return phase <= head_ ? phase : (2 * head_) - phase; }

 private:
  int head_;
};

struct Lease {
  enum class Holds : uint8_t {
    kWeights,   // gathered
    kGradient,  // whole, in fp32
    kRounded,   // this rank's finished shard in bf16, on its way elsewhere
  };

  Holds holds = Holds::kWeights;
  int first_use = 0;  // phases
  int last_use = 0;
  Place place;
  int lead = 0;  // the phases before its first use in which it arrives, if it is fetched

  // Gradients leave during the phase after their use.
  int begin() const { return first_use - lead; }
  int end() const { return holds == Holds::kWeights ? last_use : last_use + 1; }
};

struct Workspace {
  Workspace(const ModelLayout& model, const Plan& plan);

  // Null if the unit has no such lease in use at `phase`.
  const Lease* find(Lease::Holds holds, int unit, int phase) const;

  std::vector<Lease> leases;  // a gradient that is summed in place leases its own shard
  int64_t bytes = 0;
};

}  // namespace sluice::plan
