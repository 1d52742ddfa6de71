#pragma once

#include <filesystem>

#include <nlohmann/json.hpp>

#include "src/engine/timeline.h"

namespace sluice {

// One rank's operations in the Chrome trace format, a track for each queue. Perfetto opens it.
class Trace {
 public:
  // Observes `timeline` for as long as it lives.
  Trace(Timeline& timeline, const ModelLayout& model, int rank);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace() { timeline_.observe(nullptr); }

  void save(const std::filesystem::path& folder) const;

 private:
  Timeline& timeline_;
  int rank_;
  Json events_;
};

}  // namespace sluice
