#include "src/generate/batcher.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "src/plan/memory.h"

namespace sluice::generate {
namespace {

// The steps between two looks at what has been drawn. A sequence that ends wastes the rest of them,
// which costs little where a step is bound by reading the weights.
int64_t steps_at_once(DeviceKind device) { return device == DeviceKind::kCuda ? 16 : 4; }

// A sequence starts only if all have pages for this many steps, so that few are evicted.
constexpr int64_t kStepsAssured = 64;

}  // namespace

Batcher::Batcher(runtime::ModelRunner& runner, const SamplingConfig& sampling,
                 const data::Detokenizer& detokenizer, const Request& request,
                 const Listener& listener)
    : runner_(runner),
      sampling_(sampling),
      detokenizer_(detokenizer),
      request_(request),
      listener_(listener),
      cache_(count_pages()),
      completions_(request.share.end - request.share.first) {
  int64_t longest = 0;
  for (int64_t i = request.share.first; i < request.share.end; ++i) {
    const bool is_copy = !waiting_.empty() && request.prompts[i] == request.prompts[i - 1];
    waiting_.push_back({i, is_copy ? waiting_.back().first_copy : i, request.prompts[i]});
    longest = std::max(longest, most_tokens(i));
  }
  free_slots_.resize(std::min(runner.runtime().plan().generation.sequences, std::ssize(waiting_)));
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  if (runner.runtime().driver().is_gathered() && !waiting_.empty()) {
    const kernels::ComputeScope scope = runner.runtime().store().compute_scope();
    decode_loop_.emplace(runner, cache_, std::ssize(free_slots_), longest);
  }
}

void Batcher::pass() {
  const kernels::ComputeScope scope = runner_.runtime().store().compute_scope();
  admit();
  const auto is_read = [](const Sequence& it) { return it.unread() == 1; };
  if (decode_loop_ && std::ranges::all_of(running_, is_read)) {
    decode();
  } else {
    extend();
  }

  for (Sequence& sequence : running_) {
    if (sequence.state != State::kGoingOn) evict(sequence);
  }
  std::erase_if(running_, [](const Sequence& it) { return it.pages.empty(); });
  if (listener_.after_pass) listener_.after_pass();
}

int64_t Batcher::most_tokens(int64_t prompt) const {
  return std::min(std::ssize(request_.prompts[prompt]) + sampling_.max_new_tokens,
                  runner_.layout().sequence_length);
}

int64_t Batcher::count_pages() const {
  int64_t pages = 0;
  for (int64_t i = request_.share.first; i < request_.share.end; ++i)
    pages += ceil_div(most_tokens(i), kPageTokens);
  return std::min(pages, plan::cache_pages(runner_.layout(), runner_.runtime().plan()));
}

int64_t Batcher::tokens_after(const Sequence& sequence, int64_t steps) const {
  return std::min(sequence.length() + steps, most_tokens(sequence.prompt)) - 1;
}

// The full pages of an equal prompt, short of its last token, which each sequence runs itself.
std::span<const int32_t> Batcher::pages_to_share(const Sequence& sequence) const {
  if (runner_.decoder() == nullptr || sequence.has_outgrown_prompt) return {};
  const auto source = std::ranges::find_if(running_, [&](const Sequence& it) {
    return it.first_copy == sequence.first_copy && !it.has_outgrown_prompt;
  });
  if (source == running_.end()) return {};
  return std::span(source->pages)
      .first((request_.prompts[sequence.prompt].size() - 1) / kPageTokens);
}

void Batcher::admit() {
  int64_t spare = cache_.free_pages();
  for (const Sequence& sequence : running_)
    spare -=
        nn::KeyValueCache::pages_lacking(sequence.pages, tokens_after(sequence, kStepsAssured));
  while (!waiting_.empty() && !free_slots_.empty()) {
    Sequence& sequence = waiting_.front();
    const std::span<const int32_t> shared = pages_to_share(sequence);
    spare -= nn::KeyValueCache::pages_lacking(shared, tokens_after(sequence, kStepsAssured));
    if (spare < 0) return;
    sequence.pages = cache_.share(shared);
    sequence.cached = std::ssize(shared) * kPageTokens;
    cache_.grow(sequence.pages, sequence.length());
    sequence.slot = free_slots_.back();
    free_slots_.pop_back();
    running_.push_back(std::move(sequence));
    waiting_.pop_front();
  }
}

void Batcher::make_room(int64_t steps) {
  for (size_t i = 0; i < running_.size();) {
    const int64_t tokens = tokens_after(running_[i], steps);
    if (nn::KeyValueCache::pages_lacking(running_[i].pages, tokens) <= cache_.free_pages()) {
      cache_.grow(running_[i++].pages, tokens);
    } else {
      evict(running_.back());
      running_.pop_back();
    }
  }
}

// It is the next to start again, unless it has ended.
void Batcher::evict(Sequence& sequence) {
  cache_.release(sequence.pages);
  free_slots_.push_back(sequence.slot);
  if (std::exchange(sequence.state, State::kGoingOn) != State::kEnded)
    waiting_.push_front(sequence);
}

History Batcher::history_of(const Sequence& sequence) const {
  return {sequence.tokens, std::ssize(request_.prompts[sequence.prompt]),
          request_.key.with(sequence.prompt)};
}

nn::Continuation Batcher::next_of(const Sequence& sequence, int64_t count) const {
  return {
      std::span(sequence.tokens).subspan(sequence.cached, count),
      sequence.cached,
      sequence.length(),
      sequence.pages,
      sequence.slot,
      request_.attachments.empty() ? std::string_view() : request_.attachments[sequence.prompt]};
}

// It takes the tokens that the cache lacks, as far as there is room for them, and for a copy of one
// layer's keys and values that they attend to.
void Batcher::extend() {
  make_room(1);
  TokenChoice choice(runner_.model().architecture.embedding.vocabulary, sampling_);
  std::vector<nn::Continuation> parts;
  std::vector<Sequence*> drawing;
  const int64_t room = runner_.runtime().plan().generation.tokens;
  int64_t taken = 0;
  int64_t attended = 0;
  for (Sequence& sequence : running_) {
    if (decode_loop_ && sequence.unread() == 1) continue;
    const int64_t count = std::min(sequence.unread(), room - taken);
    attended += sequence.cached + count;
    if (count == 0 || attended > cache_.tokens()) break;
    parts.push_back(next_of(sequence, count));
    sequence.cached += count;
    taken += count;
    if (sequence.unread() > 0) break;
    choice.ask(taken - 1, history_of(sequence));
    drawing.push_back(&sequence);
  }
  const Tokens drawn = runner_.extend(parts, cache_, choice.on(runner_.runtime().store().device()));
  for (size_t i = 0; i < drawing.size(); ++i) append(*drawing[i], {&drawn[i], 1});
}

void Batcher::decode() {
  int64_t steps = 1;
  const auto is_free = [&](const Sequence& it) {
    return has_fixed_rules(history_of(it), sampling_);
  };
  if (std::ranges::all_of(running_, is_free)) {
    for (const Sequence& sequence : running_)
      steps = std::max(steps, most_tokens(sequence.prompt) - sequence.length());
    steps = std::min(steps, steps_at_once(runner_.runtime().plan().device));
  }
  make_room(steps);

  TokenChoice choice(runner_.model().architecture.embedding.vocabulary, sampling_, steps);
  std::vector<nn::Continuation> parts;
  for (const Sequence& sequence : running_) {
    choice.ask(std::ssize(parts), history_of(sequence));
    parts.push_back(next_of(sequence, 1));
  }
  const Tokens drawn =
      decode_loop_.value().run(parts, choice.on(runner_.runtime().store().device()).value());
  for (size_t i = 0; i < running_.size(); ++i)
    append(running_[i], std::span(drawn).subspan(i * steps, steps));
}

// As in transformers, one may begin in the prompt, but it must reach into the last token.
bool Batcher::completes_stop_string(std::span<const int32_t> tokens) const {
  return std::ranges::any_of(sampling_.stop_strings, [&](const std::string& stop) {
    const std::string tail = detokenizer_.text(tokens.last(std::min(stop.size(), tokens.size())));
    const size_t at = tail.rfind(stop);
    return at != std::string::npos &&
           at + stop.size() + detokenizer_.text(tokens.last(1)).size() > tail.size();
  });
}

// It takes the tokens up to one that ends the sequence, or after which its cache is of no use.
void Batcher::append(Sequence& sequence, std::span<const int32_t> drawn) {
  Completion& completion = completions_[sequence.prompt - request_.share.first];
  for (const int32_t token : drawn) {
    completion.tokens.push_back(token);
    if (token == kernels::kNoToken) {
      sequence.state = State::kEnded;
      return;
    }
    if (listener_.on_token) listener_.on_token(token);
    sequence.cached = sequence.length();
    sequence.tokens.push_back(token);

    const bool stops = std::ranges::count(sampling_.stop_tokens, token) > 0 ||
                       completes_stop_string(sequence.tokens);
    completion.truncated = !stops && sequence.length() >= most_tokens(sequence.prompt);
    if (stops || completion.truncated) {
      if (listener_.on_end) listener_.on_end(sequence.prompt, completion);
      sequence.state = State::kEnded;
      return;
    }
    if (runner_.decoder() != nullptr && runner_.decoder()->outgrows_cache_at(sequence.length())) {
      sequence.has_outgrown_prompt = true;
      sequence.state = State::kStale;
      return;
    }
  }
}

}  // namespace sluice::generate
