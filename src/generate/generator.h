// Generation from the engine's own shards.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "src/data/prompts.h"
#include "src/generate/config.h"
#include "src/runtime/model_runner.h"

namespace sluice::generate {

using Tokens = std::vector<int32_t>;

struct Completion {
  Tokens tokens;           // at least one, and with the one that stopped it
  bool truncated = false;  // by max_new_tokens or by the row's length
};

// An InputError if a prompt leaves no room in a sequence of `length`, which `limit` explains.
void require_room_to_complete(std::span<const Tokens> prompts, int64_t length,
                              const std::string& limit);

// Whether prompts are chats. `config` is the run's.
bool has_chat_template(const runtime::FoundModel& model, const data::DataConfig& config);
// A PromptRequest's prompts as ids, with the model's own end tokens among the rest. Collective.
data::Prompting tokenize_for(World& world, const runtime::FoundModel& model,
                             const data::DataConfig& config, const Json& prompts, bool as_chat);

// Hears of one rank's work as it goes. Any of these may be null, and none may throw.
struct Listener {
  std::function<void(int32_t token)> on_token;
  std::function<void(int64_t prompt, const Completion&)> on_end;
  std::function<void()> after_pass;
};

class Generator {
 public:
  Generator(runtime::ModelRunner& runner, SamplingConfig sampling,
            const data::Prompting& prompting);

  // Every rank gives the same prompts and gets all their completions, having made a Share of them.
  // What is sampled depends on the key, the prompt's place and the position, not on who draws it.
  // Equal prompts in a row share their keys and values. `attachments` are as in Prompting.
  // Collective.
  std::vector<Completion> complete(std::span<const Tokens> prompts, RandomKey key,
                                   const Listener& listener = {},
                                   std::span<const std::string> attachments = {}) const;

  const data::Detokenizer& detokenizer() const { return detokenizer_; }

 private:
  runtime::ModelRunner& runner_;
  SamplingConfig sampling_;
  data::Detokenizer detokenizer_;
};

}  // namespace sluice::generate
