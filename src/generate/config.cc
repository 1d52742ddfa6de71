#include "src/generate/config.h"

#include <set>

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice::generate {

void SamplingConfig::declare(Fields& fields, const std::string& section) {
  const auto ids = codec::list_of(codec::integer(0), "a token's id, or a list of them");
  fields.add(section + ".max_new_tokens", max_new_tokens, codec::integer(1, kMaxNewTokens),
             "The most tokens in a completion");
  fields.add(section + ".temperature", temperature, codec::number({.max = 1e3}),
             "Divides the logits; 0 always takes the likeliest token");
  fields.add(section + ".top_k", top_k, codec::integer(0),
             "Samples among this many likeliest tokens; 0 for all");
  fields.add(section + ".top_p", top_p, codec::number({.max = 1, .excludes_min = true}),
             "Samples among the fewest likeliest tokens that have this much probability");
  fields.add(section + ".suppress_tokens", suppress_tokens, ids, "Tokens that are never sampled");
  fields.add(section + ".stop_tokens", stop_tokens, ids,
             "Tokens that end a completion, beside the model's own");
}

void SamplingConfig::validate(int64_t vocabulary) const {
  for (const auto& [ids, verb] : {std::pair{&suppress_tokens, "suppress"},
                                  {&begin_suppress_tokens, "suppress"},
                                  {&stop_tokens, "stop at"}}) {
    if (ids->empty() || std::ranges::max(*ids) < vocabulary) continue;
    throw InputError("cannot ", verb, " the token ", std::ranges::max(*ids), "; expected an id ",
                     "below the model's vocabulary of ", vocabulary);
  }
  if (std::ssize(std::set(suppress_tokens.begin(), suppress_tokens.end())) == vocabulary) {
    throw InputError("every token is suppressed. Leave one to sample");
  }
}

void SamplesConfig::declare(Fields& fields) {
  fields.add("samples.prompts", prompts,
             codec::list_of(codec::text(), "a string, or a list of them"),
             "Completed at each evaluation, and logged");
  fields.add("samples.raw", raw, codec::boolean(), "Leaves out the chat template");
  sampling.declare(fields, "samples");
}

}  // namespace sluice::generate
