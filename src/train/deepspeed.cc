#include "src/train/deepspeed.h"

#include <string>
#include <vector>

#include "core/fields.h"
#include "sluice/core/log.h"
#include "src/plan/planner.h"

namespace sluice {
namespace {

using Keys = std::vector<std::string>;

// Sets to auto those of `keys` that the file has set. Returns the overrides that this amounts to.
Keys release(Config& config, const Keys& keys) {
  Fields fields = config.fields();
  Keys overrides;
  for (const std::string& key : keys) {
    if (!config.deepspeed->settings.contains(key)) continue;
    overrides.push_back(key + "=auto");
    fields.apply_override(overrides.back());
  }
  return overrides;
}

}  // namespace

void announce_deepspeed(const Config& config, bool table) {
  if (!config.deepspeed) return;
  if (table) log::info(config.deepspeed->table());
  for (const std::string& warning : config.deepspeed->warnings()) log::warning(warning);
}

void relax_deepspeed(Config& config, const ModelLayout& model, const Machine& machine) {
  if (!config.deepspeed || has_plan(model, machine, config.plan_request())) return;
  const Keys tiers{"memory.weights", "memory.gradients", "memory.optimizer", "memory.activations"};
  Keys all = tiers;
  all.emplace_back("train.micro_batch");

  // Tiers first, because they never change the result.
  for (const Keys& keys : {tiers, Keys{all.back()}, all}) {
    Config relaxed = config;
    const Keys overrides = release(relaxed, keys);
    if (overrides.empty() || !has_plan(model, machine, relaxed.plan_request())) continue;
    log::warning("what ", config.deepspeed->file, " asks for does not fit in memory here, so this ",
                 "run uses ", join(overrides, " "), " instead");
    release(config, keys);
    return;
  }
  release(config, all);  // so that the refusal gives the least shortfall
}

}  // namespace sluice
