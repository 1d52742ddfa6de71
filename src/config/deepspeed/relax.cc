#include "src/config/deepspeed/relax.h"

#include <string>
#include <vector>

#include "core/fields.h"
#include "sluice/core/log.h"
#include "src/plan/planner.h"

namespace sluice::config {
namespace {

using Keys = std::vector<std::string>;

constexpr const char* kMicroBatchKey = "train.micro_batch";

Keys tier_keys() {
  return {"memory.weights", "memory.gradients", "memory.optimizer", "memory.activations"};
}

Keys all_keys() {
  Keys keys = tier_keys();
  keys.emplace_back(kMicroBatchKey);
  return keys;
}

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

Config relax_deepspeed(Config config, const plan::ModelLayout& model,
                       const plan::Machine& machine) {
  if (!config.deepspeed || plan::has_plan(model, machine, config.plan_request())) return config;

  // Tiers first, because they never change the result.
  for (const Keys& keys : {tier_keys(), Keys{kMicroBatchKey}, all_keys()}) {
    Config relaxed = config;
    const Keys overrides = release(relaxed, keys);
    if (overrides.empty() || !plan::has_plan(model, machine, relaxed.plan_request())) continue;
    log::warning("what ", config.deepspeed->file, " asks for does not fit in memory here, so this ",
                 "run uses ", join(overrides, " "), " instead");
    return relaxed;
  }
  return without_deepspeeds_choices(config);  // so that the refusal gives the least shortfall
}

Config without_deepspeeds_choices(Config config) {
  if (config.deepspeed) release(config, all_keys());
  return config;
}

}  // namespace sluice::config
