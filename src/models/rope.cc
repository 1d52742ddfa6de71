#include "src/models/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <string>
#include <utility>
#include <vector>

namespace sluice::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kUsualTheta = 10000;

Codec<double> positive() { return codec::number({.excludes_min = true}); }

// Every scaling slows each pair's rotation by a share, from 0 (untouched) to 1 (by all of
// `factor`). They differ in how they choose that share.
struct Scaling {
  double factor = 1;
  double amplitude = 1;
  std::function<double(double pair, double frequency)> share = [](double, double) { return 1.0; };
};

// By the turns that a pair makes over the original context.
Scaling llama3_scaling(const formats::ModelConfig& config, double context) {
  const double few = config.need("low_freq_factor", positive());
  const double many = config.need("high_freq_factor", positive());
  return {.factor = config.need("factor", positive()),
          .share = [=](double /*pair*/, double frequency) {
            const double turns = context * frequency / kTurn;
            if (turns <= few) return 1.0;
            return turns >= many ? 0 : (many - turns) / (many - few);
          }};
}

// Along a ramp between the pairs that make beta_fast and beta_slow turns over the original context.
Scaling yarn_scaling(const formats::ModelConfig& config, double context, double theta,
                     const RopeShape& shape) {
  const auto head_dim = static_cast<double>(shape.head_dim);
  const auto pair_that_turns = [&](const char* key, double usual) {
    const double turns = config.find(key, positive()).value_or(usual);
    return head_dim / 2 * std::log(context / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_that_turns("beta_fast", 32);
  double last = pair_that_turns("beta_slow", 1);
  if (config.find("truncate", codec::boolean()).value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, head_dim - 1);
  const double span = last == first ? 0.001 : last - first;

  const double factor = config.find("factor", positive())
                            .value_or(static_cast<double>(shape.max_positions) / context);
  const auto gain = [&](double weight) {
    return 1 + (0.1 * weight * std::log(std::max(factor, 1.0)));
  };
  const double above = config.find("mscale", codec::number()).value_or(0);
  const double below = config.find("mscale_all_dim", codec::number()).value_or(0);
  const double usual = above > 0 && below > 0 ? gain(above) / gain(below) : gain(1);
  return {factor, config.find("attention_factor", positive()).value_or(usual),
          [=](double pair, double /*frequency*/) {
            return std::clamp((pair - first) / span, 0.0, 1.0);
          }};
}

// In fp32, as transformers: at distant positions the last bit of a frequency shows.
float period_of(int64_t pair, int64_t turned, double theta) {
  return std::pow(static_cast<float>(theta),
                  static_cast<float>(2 * pair) / static_cast<float>(turned));
}

// Each pair is slowed by a factor of its own, from one list up to the original context and from
// another beyond it.
nn::RopeSpec long_rope(const formats::ModelConfig& config, double context, double theta,
                       const RopeShape& shape) {
  const auto slowed_by = [&](const char* key) {
    const auto factors = config.need(key, codec::list_of(positive(), "a list of numbers above 0"));
    if (std::ssize(factors) != shape.head_dim / 2) {
      config.refuse(key, " has ", factors.size(), " numbers; expected ", shape.head_dim / 2,
                    ", one for each pair that RoPE turns");
    }
    std::vector<float> frequencies(factors.size());
    for (int64_t pair = 0; pair < std::ssize(factors); ++pair) {
      frequencies[pair] =
          1 / (static_cast<float>(factors[pair]) * period_of(pair, shape.head_dim, theta));
    }
    return frequencies;
  };
  const double factor = config.find("factor", positive())
                            .value_or(static_cast<double>(shape.max_positions) / context);
  const double usual = factor > 1 ? std::sqrt(1 + (std::log(factor) / std::log(context))) : 1;
  return {slowed_by("short_factor"),
          static_cast<float>(config.find("attention_factor", positive()).value_or(usual)),
          std::llround(context), slowed_by("long_factor")};
}

const char* type_key(const formats::ModelConfig& rope) {
  return rope.raw("rope_type").is_null() ? "type" : "rope_type";
}

// `rope` has all that concerns it, in transformers 5's way.
nn::RopeSpec spec_of(const formats::ModelConfig& rope, RopeShape shape, Architecture& model) {
  const double share =
      rope.find("partial_rotary_factor", codec::number({.max = 1, .excludes_min = true}))
          .value_or(1);
  if (share != 1 && !shape.may_be_partial) {
    rope.refuse(
        "partial_rotary_factor is not supported in this family: RoPE must turn the whole head");
  }
  shape.head_dim = static_cast<int64_t>(static_cast<double>(shape.head_dim) * share);
  if (shape.head_dim % 2 != 0 || shape.head_dim == 0) {
    rope.refuse("RoPE would turn ", shape.head_dim, " elements of a head; it needs an even number");
  }
  const double theta = rope.find("rope_theta", positive()).value_or(kUsualTheta);
  const int64_t original = rope.find("original_max_position_embeddings", codec::integer(1))
                               .value_or(shape.max_positions);
  const auto context = static_cast<double>(original);
  const std::string type = rope.find(type_key(rope), codec::text()).value_or("default");

  if (type == "dynamic") model.longer_rows_work = false;  // it is plain RoPE up to the limit
  if (type == "longrope") return long_rope(rope, context, theta, shape);
  Scaling scaling;
  if (type == "linear") {
    scaling.factor = rope.need("factor", positive());
  } else if (type == "llama3") {
    scaling = llama3_scaling(rope, context);
  } else if (type == "yarn") {
    scaling = yarn_scaling(rope, context, theta, shape);
  } else if (type != "default" && type != "dynamic") {
    rope.refuse("the RoPE type \"", type, "\" is not supported. Sluice has default, linear, ",
                "dynamic, llama3, yarn and longrope");
  }
  nn::RopeSpec spec{.amplitude = static_cast<float>(scaling.amplitude),
                    .original_positions = original};
  for (int64_t pair = 0; pair < shape.head_dim / 2; ++pair) {
    const double frequency = 1 / period_of(pair, shape.head_dim, theta);
    const double slowed = scaling.share(static_cast<double>(pair), frequency);
    spec.frequencies.push_back(
        static_cast<float>(frequency * (1 - slowed + (slowed / scaling.factor))));
  }
  return spec;
}

// Whether that type of RoPE depends on the original context.
bool extends_context(const Json& type) {
  return type == "yarn" || type == "llama3" || type == "longrope";
}

void fill_in(Json& rope, const char* key, const Json& value) {
  if (rope.value(key, Json()).is_null() && !value.is_null()) rope[key] = value;
}

// The object under `key`, with what transformers 4 keeps outside it.
Json completed(const formats::ModelConfig& config, const char* key) {
  Json rope = config.section(key).object();
  for (const char* outer : {"rope_theta", "partial_rotary_factor"})
    fill_in(rope, outer, config.raw(outer));
  // As in transformers, this one counts even against the object's own.
  const char* const original = "original_max_position_embeddings";
  const Json type = rope.value(type_key(config.section(key)), Json());
  if (!config.raw(original).is_null() && extends_context(type)) {
    rope[original] = config.raw(original);
  }
  return rope;
}

// With every key that it depends on, so that a longer limit leaves the angles as they are.
Json spelled_out(Json rope, int64_t limit, bool limit_changes) {
  fill_in(rope, "rope_type", rope.value("type", Json()));
  fill_in(rope, "rope_type", "default");
  fill_in(rope, "rope_theta", kUsualTheta);
  if (limit_changes && extends_context(rope["rope_type"])) {
    fill_in(rope, "original_max_position_embeddings", limit);
    fill_in(rope, "factor",
            static_cast<double>(limit) / rope["original_max_position_embeddings"].get<double>());
  }
  return rope;
}

void spell_for_version_4(Json rope, Json& config) {
  const auto move_out = [&](const char* key) {
    if (rope.contains(key)) config[key] = rope[key];
    rope.erase(key);
  };
  move_out("rope_theta");
  move_out("partial_rotary_factor");
  if (rope["rope_type"] == "longrope") {  // there it may have only the type and the factors
    move_out("original_max_position_embeddings");
    rope["type"] = "longrope";
    rope.erase("rope_type");
  }
  if (rope.value("rope_type", "") != "default") config["rope_scaling"] = rope;
}

}  // namespace

const char* rope_key(const formats::ModelConfig& config) {
  return config.raw("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
}

std::shared_ptr<const nn::RopeSpec> read_rope(const formats::ModelConfig& config,
                                              const RopeShape& shape, Architecture& model) {
  const char* key = rope_key(config);
  const Json rope = completed(config, key);
  if (rope.contains("full_attention") || rope.contains("sliding_attention")) {
    config.refuse("RoPE that differs between layers is not supported in this family");
  }
  model.config_for_export = [rope, limit = shape.max_positions](
                                Json saved, std::optional<int64_t> longer_rows) {
    if (longer_rows) saved["max_position_embeddings"] = *longer_rows;
    if (rope.empty() && !longer_rows) return saved;
    saved["rope_parameters"] = spelled_out(rope, limit, longer_rows.has_value());
    spell_for_version_4(saved["rope_parameters"], saved);
    return saved;
  };
  return std::make_shared<nn::RopeSpec>(spec_of(config.section(key).with(rope), shape, model));
}

RopeByLayerType read_rope_by_layer_type(const formats::ModelConfig& config, const RopeShape& shape,
                                        const char* sliding_theta_key, double sliding_theta,
                                        Architecture& model) {
  const formats::ModelConfig both = config.section("rope_parameters");
  if (!both.object().empty() && !both.mentions("full_attention") &&
      !both.mentions("sliding_attention")) {
    both.refuse("expected an object for each of full_attention and sliding_attention");
  }
  Json full = both.section("full_attention").object();
  const formats::ModelConfig scaling = config.section("rope_scaling");
  if (!scaling.mentions("rope_type") &&
      scaling.find("type", codec::text()).value_or("default") != "default") {
    scaling.refuse(
        "transformers 4 heeds \"type\" in this family, and 5 does not. Call it \"rope_type\" to "
        "scale RoPE, or remove it");
  }
  full.update(scaling.object());
  fill_in(full, "rope_theta", config.raw("rope_theta"));
  Json sliding = both.section("sliding_attention").object();
  if (sliding_theta_key != nullptr) fill_in(sliding, "rope_theta", config.raw(sliding_theta_key));
  fill_in(sliding, "rope_theta", sliding_theta);

  model.config_for_export = [=, limit = shape.max_positions](Json saved,
                                                             std::optional<int64_t> longer_rows) {
    if (longer_rows) saved["max_position_embeddings"] = *longer_rows;
    const Json of_full = spelled_out(full, limit, longer_rows.has_value());
    saved["rope_parameters"] = {
        {"full_attention", of_full},
        {"sliding_attention", spelled_out(sliding, limit, longer_rows.has_value())}};
    spell_for_version_4(of_full, saved);
    if (sliding_theta_key != nullptr) saved[sliding_theta_key] = sliding.at("rope_theta");
    return saved;
  };
  return {std::make_shared<nn::RopeSpec>(
              spec_of(both.section("full_attention").with(full), shape, model)),
          std::make_shared<nn::RopeSpec>(
              spec_of(both.section("sliding_attention").with(sliding), shape, model))};
}

}  // namespace sluice::models
