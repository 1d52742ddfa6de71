#include "src/generate/generator.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "src/data/chat_template.h"
#include "src/data/tokenizer_files.h"
#include "src/kernels/tensor.h"
#include "src/runtime/first_rank.h"

namespace sluice::generate {
namespace {

using Ids = std::vector<int64_t>;

// Those that cannot follow `tokens`, of which the first `prompt_length` are the prompt.
Ids banned_after(const Tokens& tokens, int64_t prompt_length, const SamplingConfig& config) {
  const int64_t length = std::ssize(tokens);
  const auto ends_with = [&](auto start) {
    return std::ssize(start) <= length &&
           std::ranges::equal(start, std::span(tokens).last(start.size()));
  };
  Ids banned = length == prompt_length ? config.begin_suppress_tokens : Ids();
  if (length < std::max(config.min_length, prompt_length + config.min_new_tokens)) {
    std::ranges::copy(config.stop_tokens, std::back_inserter(banned));
  }
  for (const Ids& word : config.bad_words) {
    if (ends_with(std::span(word).first(word.size() - 1))) banned.push_back(word.back());
  }
  const int64_t size = config.no_repeat_ngram_size;
  for (int64_t at = 0; size > 0 && at + size <= length; ++at) {
    if (ends_with(std::span(tokens).subspan(at, size - 1))) banned.push_back(tokens[at + size - 1]);
  }
  return banned;
}

// Rows of one length, filled up with `filler` or else with their own first. Undefined if empty.
at::Tensor upload_rows(const std::vector<Ids>& rows, std::optional<int64_t> filler,
                       at::Device device) {
  const size_t width = rows.empty() ? 0 : std::ranges::max(rows, {}, &Ids::size).size();
  if (width == 0) return {};
  Ids all;
  for (const Ids& row : rows) {
    all.insert(all.end(), row.begin(), row.end());
    all.insert(all.end(), width - row.size(), filler ? *filler : row[0]);
  }
  return kernels::upload(all, device).view({std::ssize(rows), -1});
}

// What a pass is to draw: a token after some of those that it takes.
class TokenChoice {
 public:
  TokenChoice(const runtime::LoadedModel& model, const SamplingConfig& config)
      : vocabulary_(model.architecture.embedding.vocabulary), config_(config) {}

  // For the sequence whose `tokens` so far end at the micro-batch's token `after`.
  void ask(int64_t after, double uniform, const Tokens& tokens, int64_t prompt_length) {
    places_.push_back(after);
    uniform_.push_back(uniform);
    Ids& banned = banned_.emplace_back(banned_after(tokens, prompt_length, config_));
    std::erase_if(banned, [&](int64_t id) { return id >= vocabulary_; });
    if (config_.repetition_penalty != 1) repeated_.emplace_back(tokens.begin(), tokens.end());
  }

  std::optional<runtime::Draw> on(at::Device device) const {
    if (places_.empty()) return std::nullopt;
    const bool suppresses = !config_.suppress_tokens.empty();
    const kernels::Sampling sampling{
        .repeated = upload_rows(repeated_, std::nullopt, device),
        .repetition_penalty = config_.repetition_penalty,
        .banned = upload_rows(banned_, vocabulary_, device),
        .suppressed = suppresses ? kernels::upload(config_.suppress_tokens, device) : at::Tensor(),
        .temperature = config_.temperature,
        .top_k = config_.top_k,
        .top_p = config_.top_p,
        .min_p = config_.min_p};
    return {{kernels::upload(places_, device), sampling, kernels::upload(uniform_, device)}};
  }

 private:
  int64_t vocabulary_;
  const SamplingConfig& config_;
  std::vector<int64_t> places_;
  std::vector<double> uniform_;
  std::vector<Ids> repeated_;
  std::vector<Ids> banned_;
};

// One rank's prompts on their way through the cache's slots. A pass takes from each sequence the
// tokens that the cache lacks, as far as there is room: much of a prompt, or the one just drawn. A
// sequence that ends gives its slot to the next prompt at once.
class Batcher {
 public:
  Batcher(runtime::ModelRunner& runner, const SamplingConfig& sampling,
          const data::Detokenizer& detokenizer, std::span<const Tokens> prompts,
          std::span<const std::string> attachments, runtime::Share share, RandomKey key)
      : runner_(runner),
        sampling_(sampling),
        detokenizer_(detokenizer),
        prompts_(prompts),
        attachments_(attachments),
        share_(share),
        key_(key),
        next_(share.first),
        slots_(std::min(runner.runtime().plan().generation.sequences, share.end - share.first)),
        cache_(std::ssize(slots_), capacity()),
        completions_(share.end - share.first) {
    for (int64_t i = share.first; i < share.end; ++i) {
      const bool is_copy = i > share.first && prompts[i] == prompts[i - 1];
      first_copy_.push_back(is_copy ? first_copy_.back() : i);
    }
  }

  bool is_busy() const {
    return next_ < share_.end || std::ranges::any_of(slots_, &Slot::has_value);
  }

  void pass(const Listener& listener) {
    const kernels::ComputeScope scope = runner_.runtime().store().compute_scope();
    TokenChoice choice(runner_.model(), sampling_);
    std::vector<nn::Continuation> parts;
    std::vector<Slot*> drawing;
    admit();
    const int64_t room = runner_.runtime().plan().generation.tokens;
    int64_t taken = 0;
    for (int64_t number = 0; number < std::ssize(slots_) && taken < room; ++number) {
      Slot& slot = slots_[number];
      if (!slot || slot->awaits_prompt) continue;
      const int64_t count = std::min(std::ssize(slot->tokens) - slot->cached, room - taken);
      parts.push_back({std::span(slot->tokens).subspan(slot->cached, count), number, slot->cached,
                       std::ssize(slot->tokens),
                       attachments_.empty() ? std::string_view() : attachments_[slot->prompt]});
      slot->cached += count;
      taken += count;
      if (slot->cached < std::ssize(slot->tokens)) continue;
      const uint64_t bits = key_.with(slot->prompt).bits(slot->cached);
      choice.ask(taken - 1, static_cast<double>(bits >> 24U) * 0x1p-40, slot->tokens,
                 std::ssize(prompts_[slot->prompt]));
      drawing.push_back(&slot);
    }
    const Tokens chosen =
        runner_.extend(parts, cache_, choice.on(runner_.runtime().store().device()));
    share_prompts();  // before any sequence ends
    for (size_t i = 0; i < drawing.size(); ++i) append(*drawing[i], chosen[i], listener);
    if (listener.after_pass) listener.after_pass();
  }

  const std::vector<Completion>& completions() const { return completions_; }

 private:
  struct Sequence {
    int64_t prompt;
    Tokens tokens;
    int64_t cached = 0;
    // Another slot has the same prompt, and this one will get a copy of its keys and values.
    bool awaits_prompt = false;
    bool has_outgrown_prompt = false;  // so that its keys are no longer those of the prompt alone
  };
  using Slot = std::optional<Sequence>;

  // A slot that has that prompt's keys and values, or is making them.
  std::optional<int64_t> source_of(int64_t prompt) const {
    for (int64_t number = 0; runner_.has_native_cache() && number < std::ssize(slots_); ++number) {
      const Slot& slot = slots_[number];
      if (slot && !slot->awaits_prompt && !slot->has_outgrown_prompt &&
          first_copy_[slot->prompt - share_.first] == first_copy_[prompt - share_.first])
        return number;
    }
    return std::nullopt;
  }

  void admit() {
    for (Slot& slot : slots_) {
      if (slot || next_ == share_.end) continue;
      const int64_t prompt = next_++;
      slot = Sequence{prompt, prompts_[prompt], 0, source_of(prompt).has_value()};
    }
    share_prompts();
  }

  // A copy lacks the prompt's last token, which the sequence runs itself to draw its first.
  void share_prompts() {
    for (int64_t number = 0; number < std::ssize(slots_); ++number) {
      Slot& slot = slots_[number];
      if (!slot || !slot->awaits_prompt) continue;
      const int64_t source = source_of(slot->prompt).value();
      const int64_t shared = std::ssize(slot->tokens) - 1;
      if (slots_[source]->cached < shared) continue;
      cache_.copy(source, number, shared);
      slot->cached = shared;
      slot->awaits_prompt = false;
    }
  }

  int64_t most_tokens(int64_t prompt) const {
    return std::min(std::ssize(prompts_[prompt]) + sampling_.max_new_tokens,
                    runner_.layout().sequence_length);
  }

  int64_t capacity() const {
    int64_t most = 0;
    for (int64_t i = share_.first; i < share_.end; ++i) most = std::max(most, most_tokens(i));
    return most;
  }

  // As in transformers, one may begin in the prompt, but it must reach into the last token.
  bool completes_stop_string(std::span<const int32_t> tokens) const {
    return std::ranges::any_of(sampling_.stop_strings, [&](const std::string& stop) {
      const std::string tail = detokenizer_.text(tokens.last(std::min(stop.size(), tokens.size())));
      const size_t at = tail.rfind(stop);
      return at != std::string::npos &&
             at + stop.size() + detokenizer_.text(tokens.last(1)).size() > tail.size();
    });
  }

  void append(Slot& slot, int32_t token, const Listener& listener) {
    Completion& completion = completions_[slot->prompt - share_.first];
    completion.tokens.push_back(token);
    if (token == kernels::kNoToken) {
      slot.reset();
      return;
    }
    if (listener.on_token) listener.on_token(token);
    slot->tokens.push_back(token);
    if (runner_.outgrows_cache_at(std::ssize(slot->tokens))) {
      slot->cached = 0;
      slot->has_outgrown_prompt = true;
    }
    const bool stops =
        std::ranges::count(sampling_.stop_tokens, token) > 0 || completes_stop_string(slot->tokens);
    completion.truncated = !stops && std::ssize(slot->tokens) >= most_tokens(slot->prompt);
    if (!stops && !completion.truncated) return;
    if (listener.on_end) listener.on_end(slot->prompt, completion);
    slot.reset();
  }

  runtime::ModelRunner& runner_;
  const SamplingConfig& sampling_;
  const data::Detokenizer& detokenizer_;
  std::span<const Tokens> prompts_;
  std::span<const std::string> attachments_;
  runtime::Share share_;
  RandomKey key_;
  int64_t next_;  // the first prompt that has had no slot yet
  std::vector<Slot> slots_;
  nn::KeyValueCache cache_;
  std::vector<Completion> completions_;
  std::vector<int64_t> first_copy_;  // for each prompt, where its run of equal ones starts
};

std::vector<Completion> of_all_ranks(World& world, const std::vector<Completion>& own) {
  Json list = Json::array();
  for (const auto& [tokens, truncated] : own) list.push_back(Json::array({tokens, truncated}));
  std::vector<Completion> all;
  for (const std::string& text : world.all_gather(to_text(list))) {
    for (const Json& item : Json::parse(text)) all.push_back({item[0], item[1]});
  }
  return all;
}

}  // namespace

void require_room_to_complete(std::span<const Tokens> prompts, int64_t length,
                              const std::string& limit) {
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (std::ssize(prompts[i]) < length) continue;
    throw InputError("prompt ", i + 1, " has ", prompts[i].size(), " tokens, which leaves no room ",
                     "for more: ", limit, " is ", length, ". Shorten the prompt");
  }
}

bool has_chat_template(const runtime::FoundModel& model, const data::DataConfig& config) {
  return config.chat_template || data::has_own_template(model.source.tokenizer);
}

data::Prompting tokenize_for(World& world, const runtime::FoundModel& model,
                             const data::DataConfig& config, const Json& prompts, bool as_chat) {
  const std::optional<std::string>& tokenizer = model.source.tokenizer;
  data::Prompting found;
  const Json ids = runtime::on_first_rank(world, [&] {
    if (!prompts.empty() || tokenizer == data::kByteTokenizer ||
        data::find_tokenizer_json(tokenizer)) {
      found = data::tokenize_prompts(
          {prompts, as_chat, tokenizer, model.architecture.embedding.vocabulary,
           model.architecture.takes_images},
          config);
    }
    for (const int64_t id : model.origin.end_tokens())
      found.end_tokens.push_back(narrow<int32_t>(id));
    return Json::array({found.prompts, found.end_tokens, found.attachments});
  });
  return {ids[0], ids[1], world.broadcast(found.token_bytes), ids[2]};
}

Generator::Generator(runtime::ModelRunner& runner, SamplingConfig sampling,
                     const data::Prompting& prompting)
    : runner_(runner), sampling_(std::move(sampling)), detokenizer_(prompting.token_bytes) {
  std::ranges::copy(prompting.end_tokens, std::back_inserter(sampling_.stop_tokens));
}

std::vector<Completion> Generator::complete(std::span<const Tokens> prompts, RandomKey key,
                                            const Listener& listener,
                                            std::span<const std::string> attachments) const {
  World& world = runner_.world();
  engine::ScheduleDriver& driver = runner_.runtime().driver();
  Batcher batcher(runner_, sampling_, detokenizer_, prompts, attachments,
                  {std::ssize(prompts), world.rank(), world.size()}, key);
  const auto run = [&] {
    for (;;) {
      // While weights are streamed, every pass needs the shards of the ranks that have finished.
      double busy = batcher.is_busy() ? 1 : 0;
      if (!driver.is_gathered()) world.all_reduce({&busy, 1}, Reduction::kMax);
      if (busy == 0) return;
      runner_.note("generating");
      batcher.pass(listener);
    }
  };
  runner_.runtime().plan().generation.gathered ? driver.with_weights_gathered(run) : run();
  std::vector<Completion> completions = of_all_ranks(world, batcher.completions());
  const auto is_broken = [](const Completion& it) { return it.tokens.back() == kernels::kNoToken; };
  if (const auto broken = std::ranges::find_if(completions, is_broken);
      broken != completions.end()) {
    world.together([&] {
      throw Error("the model's logits for prompt ", broken - completions.begin() + 1, " are not ",
                  "finite. Its weights have diverged, or are too large for ",
                  runner_.layout().precision_name());
    });
  }
  return completions;
}

}  // namespace sluice::generate
