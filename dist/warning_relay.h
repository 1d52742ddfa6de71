#pragma once

#include <mutex>
#include <set>
#include <span>
#include <string>

namespace sluice {

// Lets the first rank speak for all, without losing what only others have to warn of.
//
// While it lives, the other ranks print no progress and hold their warnings back. The first rank
// prints those that it has not given itself. A process has one at a time. Thread safe.
class WarningRelay {
 public:
  explicit WarningRelay(int rank);
  WarningRelay(const WarningRelay&) = delete;
  WarningRelay& operator=(const WarningRelay&) = delete;
  ~WarningRelay();  // prints what is still held back

  bool has_news() const;
  std::string take_news();
  // On the first rank, with what each rank has taken.
  void print(std::span<const std::string> news);

 private:
  int rank_;
  mutable std::mutex mutex_;
  // On the first rank those that it has printed, and elsewhere those that are held back.
  std::set<std::string> warnings_;
};

}  // namespace sluice
