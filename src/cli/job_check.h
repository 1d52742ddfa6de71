// What `sluice doctor` does with several ranks, once each has measured itself.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "sluice/core/json.h"
#include "sluice/dist/world.h"

namespace sluice::cli {

// A sentence for each rank that differs from most in a trait, or falls a third short of the median
// rank's rate. `ranks` has the "host", "traits" and "rates" of each.
std::vector<std::string> odd_ranks(const Json& ranks);

// Compares the ranks, whose `traits` should be equal and whose rates alike. Then it checks their
// collectives, the `shared` folder and a tiny run, and writes all that it has found into the
// working folder. Returns whether nothing is wrong; a slow or odd rank is only named. Collective.
bool check_job(World& world, Device& device, const Json& traits,
               const std::function<Json()>& measure_rates, const std::filesystem::path& shared);

}  // namespace sluice::cli
