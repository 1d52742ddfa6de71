#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "sluice/core/file.h"

namespace sluice::checkpoint {

// Called for each few MiB of long work, to show that it goes on.
using Progress = std::function<void()>;

// XXH3 with 64 bits, as `xxhsum -H3` prints it.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  void add(Buffer bytes);
  void add(const File& file, int64_t bytes, const Progress& progress = {});  // its first ones
  uint64_t value() const;

  static uint64_t of(std::string text);
  static std::string to_hex(uint64_t value);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sluice::checkpoint
