#include "src/train/advice.h"

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "core/fields.h"
#include "src/plan/planner.h"
#include "src/plan/step_time.h"

namespace sluice::train {
namespace {

struct Economy {
  std::vector<std::string> overrides;
  const char* what;
};

std::vector<Economy> economies_for(const config::Config& config) {
  std::vector<Economy> all;
  // Divided experts may allow fewer shards than there are ranks.
  if (config.train.expert_parallel > 1)
    all.push_back({{"train.expert_parallel=1"}, "experts that are gathered whole"});
  const bool may_adapt = config.model.freeze.empty() && config.objective.mixup_alpha == 0;
  if (!config.lora.enabled && may_adapt) {
    all.push_back({{"lora={}"}, "LoRA"});
    all.push_back({{"lora={}", "model.quantize=nf4"}, "LoRA on a quantized base"});
  }
  if (config.lora.enabled) {
    all.push_back({{"model.quantize=nf4"}, "a quantized base"});
    return all;
  }
  all.push_back({{"optimizer.state=bf16"}, "all weights, with compact state"});
  all.push_back({{"optimizer.state=int8"}, "all weights, with the most compact state"});
  return all;
}

}  // namespace

plan::Plan plan_or_advise(const config::Config& config, const models::Architecture& architecture,
                          const plan::ModelLayout& layout, const plan::Machine& machine,
                          const plan::PlanRequest& request) {
  const auto tokens_per_second = [&](const Economy& economy) -> std::optional<double> {
    config::Config other = config;
    for (const std::string& assignment : economy.overrides)
      other.fields().apply_override(assignment);
    try {
      nn::DecoderOptions options = options_of(architecture, other, machine.device, machine.ranks);
      options.sequence_length = layout.sequence_length;
      const plan::ModelLayout smaller = models::layout_of(architecture, options);
      if (!plan::has_plan(smaller, machine, request)) return std::nullopt;
      const plan::Plan plan = plan::make_plan(smaller, machine, request);
      return static_cast<double>(request.global_batch * plan.data.usual.longest) /
             plan::predict_step_time(smaller, plan, machine).seconds;
    } catch (const InputError&) {
      return std::nullopt;  // this model or precision does not allow it
    }
  };
  try {
    return plan::make_plan(layout, machine, request);
  } catch (const plan::DoesNotFit& refusal) {
    std::vector<std::string> remedies;
    for (const Economy& economy : economies_for(config)) {
      const std::optional<double> rate = tokens_per_second(economy);
      if (!rate) continue;
      remedies.push_back(str(join(economy.overrides, " "), " (", economy.what, ": about ",
                             format_count(std::llround(*rate)), " tokens/s)"));
    }
    remedies.insert(remedies.end(), refusal.remedies.begin(), refusal.remedies.end());
    throw plan::DoesNotFit(refusal.shortfall, remedies);
  }
}

}  // namespace sluice::train
