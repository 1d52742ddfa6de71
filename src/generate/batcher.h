#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/generate/decode_loop.h"
#include "src/generate/generator.h"
#include "src/generate/token_choice.h"

namespace sluice::generate {

// One rank's prompts on their way through the model, in a batch that sequences join and leave.
//
// A sequence starts when the cache has pages for it, and takes more as it grows. If they run out,
// the youngest gives its own back, and later has its tokens read again. Passes serve the oldest
// first, so a sequence may share an older one's pages before those have been filled.
class Batcher {
 public:
  struct Request {
    std::span<const Tokens> prompts;  // of all ranks
    std::span<const std::string> attachments;
    runtime::Share share;
    RandomKey key;
  };

  // All must outlive it, and so must gathered weights.
  Batcher(runtime::ModelRunner& runner, const SamplingConfig& sampling,
          const data::Detokenizer& detokenizer, const Request& request, const Listener& listener);

  bool is_busy() const { return !waiting_.empty() || !running_.empty(); }
  // Reads some prompts, or decodes a few tokens. Collective, unless the weights are gathered.
  void pass();
  const std::vector<Completion>& completions() const { return completions_; }

 private:
  enum class State : uint8_t { kGoingOn, kStale, kEnded };  // stale: its keys must be made again
  struct Sequence {
    int64_t prompt;
    int64_t first_copy;  // where its run of equal prompts starts
    Tokens tokens;
    nn::KeyValueCache::PageList pages;
    int64_t cached = 0;  // tokens
    int64_t slot = 0;
    bool has_outgrown_prompt = false;  // so that its keys are no longer those of the prompt alone
    State state = State::kGoingOn;

    int64_t length() const { return std::ssize(tokens); }
    int64_t unread() const { return length() - cached; }
  };

  int64_t most_tokens(int64_t prompt) const;
  int64_t count_pages() const;
  // What it will have in the cache after so many more steps.
  int64_t tokens_after(const Sequence& sequence, int64_t steps) const;
  std::span<const int32_t> pages_to_share(const Sequence& sequence) const;
  void admit();
  void make_room(int64_t steps);
  void evict(Sequence& sequence);

  History history_of(const Sequence& sequence) const;
  nn::Continuation next_of(const Sequence& sequence, int64_t count) const;
  void extend();
  void decode();
  bool completes_stop_string(std::span<const int32_t> tokens) const;
  void append(Sequence& sequence, std::span<const int32_t> drawn);

  runtime::ModelRunner& runner_;
  const SamplingConfig& sampling_;
  const data::Detokenizer& detokenizer_;
  Request request_;
  const Listener& listener_;
  nn::KeyValueCache cache_;
  std::optional<DecodeLoop> decode_loop_;
  std::deque<Sequence> waiting_;
  std::vector<Sequence> running_;  // the oldest first
  std::vector<int64_t> free_slots_;
  std::vector<Completion> completions_;
};

}  // namespace sluice::generate
