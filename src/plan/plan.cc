#include "src/plan/plan.h"

#include <algorithm>
#include <map>
#include <string>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"

namespace sluice::plan {
namespace {

// The name of the one choice that was made, or else each choice's share of the bytes.
template <class Choice>
Json shares(const std::map<Choice, int64_t>& bytes) {
  if (bytes.size() == 1) return name_of(bytes.begin()->first);
  int64_t total = 0;
  for (const auto& [choice, count] : bytes) total += count;
  Json result = Json::object();
  for (const auto& [choice, count] : bytes) {
    result[std::string(name_of(choice))] = static_cast<double>(count) / static_cast<double>(total);
  }
  return result;
}

Json describe_role(const Plan& plan, const ModelLayout& model, Tier Placement::* role) {
  std::map<Tier, int64_t> elements;
  for (size_t unit = 0; unit < plan.units.size(); ++unit) {
    if (model.units[unit].frozen() && role != &Placement::weights) continue;
    elements[plan.units[unit].*role] += model.units[unit].elements;
  }
  return shares(elements);
}

Json describe_activations(const Plan& plan, const ModelLayout& model) {
  std::map<StashPolicy, int64_t> bytes;
  const auto& saved = plan.activations.front().saved;
  for (size_t block = 0; block < saved.size(); ++block) {
    for (size_t entry = 0; entry < saved[block].size(); ++entry) {
      bytes[saved[block][entry]] += model.blocks[block].saved[entry].bytes_per_token;
    }
  }
  return shares(bytes);
}

}  // namespace

const ActivationPlan& Plan::activations_for(std::span<const int64_t> micro_tokens) const {
  const auto found = std::ranges::find_if(
      activations, [&](const ActivationPlan& it) { return it.size.covers(micro_tokens); });
  check(found != activations.end(), "the plan has no room for micro-batches of ",
        join(micro_tokens), " tokens");
  return *found;
}

int Plan::usual_micro_batches() const {
  return narrow<int>(ceil_div(data.usual.rows, split.rows_of(data.usual.longest)));
}

DType Plan::gradient_type(const ModelLayout& model) const {
  return model.precision == DType::kBf16 && split.sweeps == 1 ? DType::kBf16 : DType::kFp32;
}

Tier Plan::gradient_tier(int unit) const {
  return stores_gradients() ? units.at(unit).gradients : Tier::kDevice;
}

bool Plan::computes_in_place(int unit) const {
  return mesh.shards == 1 && units.at(unit).weights == Tier::kDevice;
}

bool Plan::sums_in_place(int unit) const {
  return keeps_running_sum() && units.at(unit).gradients == Tier::kDevice;
}

bool Plan::updates_from_disk(int unit) const {
  return units.at(unit).weights == Tier::kNvme || units.at(unit).optimizer == Tier::kNvme ||
         gradient_tier(unit) == Tier::kNvme;
}

Json describe(const Plan& plan, const ModelLayout& model) {
  Json choices{
      {"device", name_of(plan.device)},
      {"precision", model.precision_name()},
      {"shard_ranks", plan.mesh.shards},
      {"sequence_length", model.sequence_length},
      {"micro_batch", std::min(plan.data.usual.rows, plan.split.rows_of(plan.data.usual.longest))},
      {"micro_tokens", plan.split.micro_tokens},
      {"sweep", std::min(plan.split.sweep, plan.usual_micro_batches())},
      {"sweeps", plan.usual_sweeps()},
      {"overlap", name_of(plan.overlap)},
      {"weights", describe_role(plan, model, &Placement::weights)},
      {"gradients",
       plan.stores_gradients() ? describe_role(plan, model, &Placement::gradients) : "none"},
      {"optimizer", describe_role(plan, model, &Placement::optimizer)},
      {"activations", plan.autograd ? "auto" : describe_activations(plan, model)}};
  if (plan.generation.sequences > 0) {
    choices["generation"] = {{"sequences", plan.generation.sequences},
                             {"weights", plan.generation.gathered ? "gathered" : "streamed"}};
  }
  return choices;
}

}  // namespace sluice::plan
