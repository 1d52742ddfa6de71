// Generation from the engine's own shards. No LibTorch.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "src/data/detokenizer.h"
#include "src/train/worker.h"

namespace sluice {

using Tokens = std::vector<int32_t>;

struct Completion {
  Tokens tokens;           // at least one, and with the one that stopped it
  bool truncated = false;  // by max_new_tokens or by the row's length
};

// An InputError if a prompt leaves no room in a sequence of `length`, which `limit` explains.
void require_room_to_complete(std::span<const Tokens> prompts, int64_t length,
                              const std::string& limit);

class Generator {
 public:
  using Listener = std::function<void(int32_t token)>;

  Generator(Worker& worker, SamplingConfig sampling, const Prompting& prompting);

  // Every rank gives the same prompts and gets all their completions, having made a Share of them.
  // What is sampled depends on the key, the prompt's place and the position, not on who draws it.
  // `listener` hears this rank's tokens as they come. Collective.
  std::vector<Completion> complete(std::span<const Tokens> prompts, RandomKey key,
                                   const Listener& listener = {}) const;

  const Detokenizer& detokenizer() const { return detokenizer_; }

 private:
  Worker& worker_;
  SamplingConfig sampling_;
  Detokenizer detokenizer_;
};

}  // namespace sluice
