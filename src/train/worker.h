#pragma once

#include <functional>
#include <memory>
#include <string>

#include "dist/watchdog.h"
#include "src/checkpoint/weight_digest.h"
#include "src/engine/engine.h"
#include "src/train/preparation.h"

namespace sluice {

// One rank's engine, running under a watchdog. Making one takes the plan's memory. Collective.
class Worker {
 public:
  explicit Worker(Preparation& prepared);

  enum class Parts : uint8_t { kWeights, kAll };
  // With no `checkpoint`, the weights that a run begins with. The reference model comes with
  // either. Where that reads model.path's weights, it identifies them too.
  void load(const std::shared_ptr<const Checkpoint>& checkpoint, Parts parts);

  // Reads them for that alone, unless they have been identified.
  void identify_base();

  // Tells the watchdog that this rank has made progress, and what it does now. Thread safe.
  void note(std::string what) { watchdog_.note(step_, std::move(what)); }
  void note(int64_t step, std::string what) { watchdog_.note(step_ = step, std::move(what)); }

  // As World::together(), but the other ranks only wait.
  void on_first_rank(const std::function<void()>& work) {
    ready.world.together(ready.world.rank() == 0 ? work : [] {});
  }

  // Likewise, and every rank gets the answer.
  bool first_rank_finds(const std::function<bool()>& question) {
    return !ready.world.on_first_rank([&] { return question() ? "yes" : ""; }).empty();
  }

  Engine& engine() { return *engine_; }
  Watchdog& watchdog() { return watchdog_; }

  Preparation& ready;
  double peak_flops = 0;  // of all ranks together

 private:
  // `digest`, if given, takes what it reads of the base's tensors.
  void load_part(const InitialState& state, StatePart part, WeightDigest* digest = nullptr);

  int64_t step_ = 0;
  std::shared_ptr<Communicator> group_;
  Watchdog watchdog_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace sluice
