// Keeps the ranks' collectives in one order, though their programs take different branches.
//
// A rank cannot gather or reduce alone, and cannot know what the others will need. So whenever it
// needs something it says so, and hears what each of the others is waiting for. All of them serve
// the request that comes first in a pass, and those whose request it was go on. A rank that is
// ahead thereby waits for the others to catch up, and helps them on their way.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "sluice/dist/world.h"

namespace sluice::engine {

// One thread at a time uses it. All ranks must add the same drivers in the same order.
class Rendezvous {
 public:
  // Does one request's collectives. The lower a request's number, the earlier it is in a pass.
  using Server = std::function<void(int request)>;

  explicit Rendezvous(World& world) : world_(world) {}

  int add(Server server);
  void remove(int driver) { servers_.erase(driver); }

  // Returns once all ranks have served this request.
  void request(int driver, int number);
  // Serves the others until none needs anything. If all have paused equally often, they may then
  // use collectives of their own.
  void pause();
  // Serves the others until all have come here. It is an InputError on all if some have come to
  // another `place`, which the message names.
  void meet(const std::string& place);

  World& world() const { return world_; }

 private:
  // Returns the least of all ranks' words, having served it if it is a request.
  uint64_t take_turn(uint64_t word);

  World& world_;
  std::map<int, Server> servers_;
  int drivers_ = 0;
};

}  // namespace sluice::engine
