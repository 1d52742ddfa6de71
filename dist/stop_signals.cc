#include "dist/stop_signals.h"

#include <atomic>

#include "sluice/core/error.h"

namespace sluice {
namespace {

struct Signal {
  int number;
  std::string_view name;
};

constexpr std::array<Signal, 5> kSignals{{{SIGUSR1, "SIGUSR1"},
                                          {SIGTERM, "SIGTERM"},
                                          {SIGINT, "SIGINT"},
                                          {SIGHUP, "SIGHUP"},
                                          {SIGPIPE, "SIGPIPE"}}};

// A handler can reach only globals, and safely only lock-free ones.
static_assert(std::atomic<int>::is_always_lock_free);
std::atomic<int> first_caught = 0;
std::atomic<bool> installed = false;

void mark(int number) {
  int none = 0;
  first_caught.compare_exchange_strong(none, number);
}

}  // namespace

StopSignals::StopSignals(Catches catches) {
  check(!installed.exchange(true), "the stop signals are caught already");
  first_caught = 0;
  catches == Catches::kAll ? catch_all() : install(0);
}

StopSignals::~StopSignals() {
  for (size_t i = 0; i < kSignals.size(); ++i) {
    if (earlier_[i]) sigaction(kSignals[i].number, &*earlier_[i], nullptr);
  }
  installed = false;
}

void StopSignals::catch_all() {
  for (size_t i = 0; i < kSignals.size(); ++i) {
    if (!earlier_[i]) install(i);
  }
}

void StopSignals::install(size_t index) {
  const auto [number, name] = kSignals[index];
  struct sigaction& earlier = earlier_[index].emplace();
  sigaction(number, nullptr, &earlier);
  if (number == SIGHUP && earlier.sa_handler == SIG_IGN) return;

  struct sigaction action{};
  action.sa_handler = mark;
  action.sa_flags = SA_RESTART;  // the work goes on, so its system calls must not fail
  if (number == SIGINT) action.sa_flags |= static_cast<int>(SA_RESETHAND);
  check(sigaction(number, &action, nullptr) == 0, "cannot catch ", name);
}

std::optional<std::string_view> StopSignals::caught() const {
  for (const auto& [number, name] : kSignals) {
    if (number == first_caught) return name;
  }
  return std::nullopt;
}

}  // namespace sluice
