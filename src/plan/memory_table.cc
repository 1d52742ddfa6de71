#include "src/plan/memory_table.h"

#include <iomanip>
#include <map>
#include <sstream>

namespace sluice {
namespace {

const char* row_of(Space space) {
  if (space == Space::kWeights) return "weights";
  if (space == Space::kGradients) return "gradients";
  if (holds_optimizer_state(space)) return "optimizer";
  if (holds_shadow(space)) return "reference";
  return space == Space::kHostSwap || space == Space::kNvmeSwap ? "activations" : "buffers";
}

}  // namespace

std::string memory_table(const ModelLayout& model, const Plan& plan, const TierBytes& budgets) {
  std::map<std::string, TierBytes> rows{{"total", predict_bytes(model, plan)}, {"budget", budgets}};
  for (const auto& [place, tier] : list_allocations(model, plan)) {
    rows[row_of(place.space)][tier] += footprint(place.end());
  }
  rows["activations"][Tier::kDevice] += predict_tensor_bytes(model, plan);

  constexpr int kColumn = 13;
  std::ostringstream table;
  table << std::left << std::setw(kColumn + 4) << "Memory per rank" << std::right;
  for (const Tier tier : kTiers) table << std::setw(kColumn) << name_of(tier);
  for (const std::string name : {"weights", "gradients", "optimizer", "reference", "activations",
                                 "buffers", "total", "budget"}) {
    if (name == "reference" && !rows.contains(name)) continue;
    table << "\n  " << std::left << std::setw(kColumn + 2) << name << std::right;
    for (const Tier tier : kTiers) {
      table << std::setw(kColumn) << (rows[name][tier] > 0 ? format_bytes(rows[name][tier]) : "-");
    }
  }
  return table.str();
}

}  // namespace sluice
