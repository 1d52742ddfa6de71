#pragma once

#include "sluice/core/event.h"

namespace sluice {

// How often a second `work` runs, when it is repeated for about `seconds`, and at least once.
template <class Work>
double runs_per_second(double seconds, Work work) {
  const double began = seconds_now();
  for (int runs = 1;; ++runs) {
    work();
    if (const double taken = seconds_now() - began; taken >= seconds) return runs / taken;
  }
}

}  // namespace sluice
