#include "src/model/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "src/formats/model_config.h"

namespace sluice {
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
Scaling llama3_scaling(const ModelConfig& config, double context) {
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
Scaling yarn_scaling(const ModelConfig& config, double context, double theta,
                     const Architecture& architecture) {
  const auto head_dim = static_cast<double>(architecture.head_dim);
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
                            .value_or(static_cast<double>(architecture.max_positions) / context);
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

}  // namespace

Json with_portable_rope(Json config, std::optional<int64_t> longer_rows) {
  const Json scaling = config.value("rope_scaling", Json());
  Json rope = scaling.empty() ? config.value("rope_parameters", Json()) : scaling;
  if (rope.empty() && !config.contains("rope_theta") && !longer_rows) return config;

  if (rope.empty()) rope = Json::object();
  const auto fill_in = [&](const char* key, const Json& usual) {
    const Json outer = config.value(key, Json());
    if (rope.value(key, Json()).is_null()) rope[key] = outer.is_null() ? usual : outer;
  };
  if (!rope.contains("rope_type")) rope["rope_type"] = rope.value("type", "default");
  fill_in("rope_theta", kUsualTheta);
  // These two would otherwise follow the limit, and turn the heads in another way than in training.
  const Json limit = config.value("max_position_embeddings", Json());
  const bool pins = longer_rows && limit.is_number() &&
                    (rope["rope_type"] == "yarn" || rope["rope_type"] == "llama3");
  if (pins) {
    fill_in("original_max_position_embeddings", limit);
    fill_in("factor", limit.get<double>() / rope["original_max_position_embeddings"].get<double>());
  }
  if (longer_rows) config["max_position_embeddings"] = *longer_rows;

  config["rope_parameters"] = rope;
  config["rope_theta"] = rope["rope_theta"];
  rope.erase("rope_theta");
  if (rope["rope_type"] != "default" && (scaling.empty() || pins)) config["rope_scaling"] = rope;
  return config;
}

void read_rope(const ModelConfig& config, Architecture& architecture) {
  // transformers 5 keeps everything in rope_parameters; 4 has rope_scaling, and the rest outside.
  const ModelConfig rope =
      config.section(config.raw("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
  const auto find = [&](const char* key) {
    const std::optional<double> inner = rope.find(key, positive());
    return inner ? inner : config.find(key, positive());
  };
  if (rope.mentions("full_attention") || rope.mentions("sliding_attention")) {
    rope.refuse("RoPE that differs between layers is not supported");
  }
  if (find("partial_rotary_factor").value_or(1) != 1) {
    config.refuse("partial_rotary_factor is not supported: RoPE must turn the whole head");
  }
  if (architecture.head_dim % 2 != 0) {
    config.refuse("a head has ", architecture.head_dim, " elements; RoPE needs an even number");
  }

  const double theta = find("rope_theta").value_or(kUsualTheta);
  const double context = find("original_max_position_embeddings")
                             .value_or(static_cast<double>(architecture.max_positions));
  const std::string type =
      rope.find(rope.mentions("rope_type") ? "rope_type" : "type", codec::text())
          .value_or("default");
  Scaling scaling;
  if (type == "linear") {
    scaling.factor = rope.need("factor", positive());
  } else if (type == "llama3") {
    scaling = llama3_scaling(rope, context);
  } else if (type == "yarn") {
    scaling = yarn_scaling(rope, context, theta, architecture);
  } else if (type == "dynamic") {
    architecture.longer_rows_work = false;  // it is plain RoPE up to the model's limit
  } else if (type != "default") {
    rope.refuse("the RoPE type \"", type, "\" is not supported. Sluice has default, linear, ",
                "dynamic, llama3 and yarn");
  }

  Rope result{.amplitude = static_cast<float>(scaling.amplitude)};
  for (int64_t pair = 0; pair < architecture.head_dim / 2; ++pair) {
    // In fp32, as transformers: at distant positions the last bit of a frequency shows.
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(architecture.head_dim);
    const double frequency = 1 / std::pow(static_cast<float>(theta), exponent);
    const double share = scaling.share(static_cast<double>(pair), frequency);
    result.frequencies.push_back(
        static_cast<float>(frequency * (1 - share + (share / scaling.factor))));
  }
  architecture.rope = result;
}

}  // namespace sluice
