// The batch split changes the order of summation. So it follows from sizes and budgets alone: not
// from rates, threads, the overlap mode or the tiers that were asked for.
#pragma once

#include <cstdint>
#include <vector>

#include "src/plan/machine.h"
#include "src/plan/plan.h"
#include "src/plan/request.h"

namespace sluice {

// Past this many tokens a micro-batch's GEMMs gain nothing; at a quarter they lose a few percent.
constexpr int64_t micro_batch_tokens(DeviceKind device) {
  return device == DeviceKind::kCuda ? 16384 : 4096;
}

BatchSplit choose_split(const ModelLayout& model, const Machine& machine,
                        const PlanRequest& request);

// `split`, and then the smaller ones that the request allows, in order of preference.
std::vector<BatchSplit> with_fallbacks(const BatchSplit& split, const PlanRequest& request);

}  // namespace sluice
