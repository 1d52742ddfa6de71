#include "src/engine/rendezvous.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "sluice/core/error.h"

namespace sluice::engine {
namespace {

// A request's word is its driver and its number. These two come after every request.
constexpr uint64_t kMeeting = std::numeric_limits<uint64_t>::max();
constexpr uint64_t kPausing = kMeeting - 1;
constexpr unsigned kNumberBits = 32;

}  // namespace

int Rendezvous::add(Server server) {
  servers_[drivers_] = std::move(server);
  return drivers_++;
}

uint64_t Rendezvous::take_turn(uint64_t word) {
  const uint64_t first = std::ranges::min(world_.all_gather(word));
  if (first < kPausing) {
    servers_.at(static_cast<int>(first >> kNumberBits))(static_cast<int32_t>(first));
  }
  return first;
}

void Rendezvous::request(int driver, int number) {
  const uint64_t word = (static_cast<uint64_t>(driver) << kNumberBits) + number;
  while (take_turn(word) != word) {
  }
}

void Rendezvous::pause() {
  while (take_turn(kPausing) != kPausing) {
  }
}

void Rendezvous::meet(const std::string& place) {
  while (take_turn(kMeeting) != kMeeting) {
  }
  const std::vector<std::string> places = world_.all_gather(place);
  const auto other = std::ranges::find_if(places, [&](const auto& it) { return it != places[0]; });
  if (other == places.end()) return;
  throw InputError("rank 0 has come to ", places[0], ", but rank ", other - places.begin(), " to ",
                   *other, ". All ranks must come to these equally often and in the same order, ",
                   "even one that has run out of data");
}

}  // namespace sluice::engine
