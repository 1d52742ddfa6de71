#include "src/generate/generation_config.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "src/formats/model_config.h"

namespace sluice::generate {
namespace {

// Each with the value that turns it off, beside null.
void refuse_unsupported(const formats::ModelConfig& config, bool samples) {
  std::vector<std::pair<const char*, Json>> settings{{"num_beams", 1},
                                                     {"penalty_alpha", 0},
                                                     {"guidance_scale", 1},
                                                     {"dola_layers", nullptr},
                                                     {"sequence_bias", nullptr},
                                                     {"force_words_ids", nullptr},
                                                     {"forced_bos_token_id", nullptr},
                                                     {"forced_eos_token_id", nullptr},
                                                     {"encoder_repetition_penalty", 1},
                                                     {"encoder_no_repeat_ngram_size", 0},
                                                     {"exponential_decay_length_penalty", nullptr},
                                                     {"watermarking_config", nullptr},
                                                     {"token_healing", false}};
  if (samples) {
    settings.insert(
        settings.end(),
        {{"typical_p", 1}, {"epsilon_cutoff", 0}, {"eta_cutoff", 0}, {"top_h", nullptr}});
  }
  for (const auto& [key, off] : settings) {
    const Json value = config.raw(key);
    if (value.empty() || value == off) continue;
    config.refuse(key, " is ", to_text(value), ", which Sluice cannot generate with. Add ",
                  "--no-generation-config to leave out all of that file but its end tokens");
  }
}

}  // namespace

SamplingConfig read_generation_config(const Json& settings) {
  const formats::ModelConfig config(settings, "the model's generation config");
  const bool samples = config.find("do_sample", codec::boolean()).value_or(false);
  refuse_unsupported(config, samples);

  const auto count = [&](const char* key) { return config.find(key, codec::integer(0)); };
  const auto ids = codec::list_of(codec::integer(0), "a list of tokens' ids");
  const auto ids_of = [&](const char* key) {
    return config.find(key, ids).value_or(std::vector<int64_t>());
  };
  SamplingConfig sampling{
      .temperature = samples ? config.find("temperature", codec::number()).value_or(1) : 0,
      .top_k = count("top_k").value_or(50),
      .top_p = config.find("top_p", codec::number({.max = 1, .excludes_min = true})).value_or(1),
      .suppress_tokens = ids_of("suppress_tokens"),
      .min_p = config.find("min_p", codec::number({.max = 1})).value_or(0),
      .repetition_penalty =
          config.find("repetition_penalty", codec::number({.excludes_min = true})).value_or(1),
      .no_repeat_ngram_size = count("no_repeat_ngram_size").value_or(0),
      .min_new_tokens = count("min_new_tokens").value_or(0),
      .min_length = count("min_new_tokens") ? 0 : count("min_length").value_or(0),
      .begin_suppress_tokens = ids_of("begin_suppress_tokens"),
      .bad_words = config.find("bad_words_ids", codec::list_of(ids, "lists of tokens' ids"))
                       .value_or(std::vector<std::vector<int64_t>>()),
      .stop_strings =
          config.find("stop_strings", codec::list_of(codec::text(), "a list of strings"))
              .value_or(std::vector<std::string>())};
  // An end token alone is never a bad word.
  const std::vector<int64_t> ends = ids_of("eos_token_id");
  std::erase_if(sampling.bad_words, [&](const std::vector<int64_t>& word) {
    return word.empty() || (word.size() == 1 && std::ranges::count(ends, word[0]) > 0);
  });
  if (const auto most =
          config.find("max_new_tokens", codec::integer(1, SamplingConfig::kMaxNewTokens))) {
    sampling.max_new_tokens = *most;
  } else if (config.raw("max_length").is_number()) {
    sampling.max_length = config.need("max_length", codec::integer(1));
    sampling.max_new_tokens = SamplingConfig::kMaxNewTokens;
  }
  return sampling;
}

}  // namespace sluice::generate
