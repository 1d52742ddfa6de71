#include "src/checkpoint/adapter_config.h"

#include <algorithm>
#include <array>
#include <regex>
#include <string_view>

#include "sluice/core/file.h"
#include "src/formats/model_config.h"

namespace sluice::checkpoint {
namespace {

constexpr const char* kQuantizationFile = "base_quantization.json";
constexpr const char* kChangesFile = "base_config.json";

// Keys that are read, that show in the saved tensors, or that matter only while PEFT trains. Any
// other that is set asks for a variant of LoRA, perhaps one that is newer than this list.
constexpr auto kPlainKeys = std::to_array<std::string_view>({"alpha_pattern",
                                                             "auto_mapping",
                                                             "base_model_name_or_path",
                                                             "bias",
                                                             "ensure_weight_tying",
                                                             "eva_config",
                                                             "exclude_modules",
                                                             "fan_in_fan_out",
                                                             "inference_mode",
                                                             "init_lora_weights",
                                                             "layers_pattern",
                                                             "layers_to_transform",
                                                             "lora_alpha",
                                                             "lora_dropout",
                                                             "megatron_core",
                                                             "modules_to_save",
                                                             "modules_to_tie",
                                                             "peft_type",
                                                             "peft_version",
                                                             "qalora_group_size",
                                                             "r",
                                                             "rank_pattern",
                                                             "runtime_config",
                                                             "sluice",
                                                             "target_modules",
                                                             "target_parameters",
                                                             "task_type",
                                                             "trainable_token_indices",
                                                             "use_rslora"});

// The others, such as PiSSA's, change the base too.
constexpr auto kPlainStarts = std::to_array<std::string_view>({"gaussian", "eva", "orthogonal"});

void refuse_variants(const Json& object, const formats::ModelConfig& config) {
  const auto refuse = [&](const std::string& key) {
    config.refuse(key, " is ", to_text(config.raw(key)), ", and Sluice reads plain LoRA only. ",
                  "Merge the adapter with PEFT's merge_and_unload(), and give the saved model");
  };
  if (config.raw("peft_type") != "LORA") refuse("peft_type");
  const Json start = config.raw("init_lora_weights");
  if (start.is_string() && std::ranges::count(kPlainStarts, start.get<std::string>()) == 0) {
    refuse("init_lora_weights");
  }
  for (const auto& [key, value] : object.items()) {
    const bool unset = value.empty() || value == false || (key == "revision" && value == "main");
    if (!unset && std::ranges::count(kPlainKeys, key) == 0) refuse(key);
  }
}

std::map<std::string, std::vector<int64_t>> read_trainable_tokens(
    const formats::ModelConfig& config) {
  const Json listed = config.raw("trainable_token_indices");
  if (listed.empty()) return {};
  try {
    if (listed.is_array()) return {{"", listed.get<std::vector<int64_t>>()}};
    return listed.get<std::map<std::string, std::vector<int64_t>>>();
  } catch (const Json::exception&) {
    config.refuse("trainable_token_indices is not a list of ids, nor such lists by module");
  }
}

std::vector<AdapterConfig::AlphaPattern> read_alpha_patterns(const formats::ModelConfig& config) {
  const formats::ModelConfig listed = config.section("alpha_pattern");
  std::vector<AdapterConfig::AlphaPattern> patterns;
  for (const auto& [key, value] : listed.object().items()) {
    try {
      patterns.push_back({[pattern = std::regex(str("(.*\\.)?(", key, ")"))](
                              const std::string& name) { return std::regex_match(name, pattern); },
                          listed.need(key, codec::number({.max = 1e6}))});
    } catch (const std::regex_error&) {
      listed.refuse("Sluice cannot read the pattern ", to_text(key),
                    ". Merge the adapter with PEFT");
    }
  }
  return patterns;
}

}  // namespace

double AdapterConfig::alpha_of(const std::string& module) const {
  for (const auto& [matches, alpha] : alpha_patterns) {
    if (matches(module)) return alpha;
  }
  return lora.alpha;
}

std::optional<AdapterConfig> AdapterConfig::find(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::filesystem::exists(folder / kFileName, ignored) ? std::optional(read(folder))
                                                              : std::nullopt;
}

AdapterConfig AdapterConfig::read(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kFileName;
  const Json object = read_json_object(path);
  const formats::ModelConfig config(object, str(path));
  refuse_variants(object, config);

  AdapterConfig adapter{
      .base = config.need("base_model_name_or_path", codec::text()),
      .lora =
          {.enabled = true,
           .rank = config.need("r", codec::integer(1, LoraConfig::kMaxRank)),
           .alpha = config.need("lora_alpha", codec::number({.max = 1e6})),
           .dropout = config.find("lora_dropout", codec::number({.max = 1})).value_or(0),
           .targets =
               config.find("target_modules", codec::paths()).value_or(std::vector<std::string>()),
           .rank_stabilized = config.flag("use_rslora"),
           .train_also =
               config.find("modules_to_save", codec::paths()).value_or(std::vector<std::string>())},
      .transposed = config.find("fan_in_fan_out", codec::boolean()).value_or(false),
      .ties_head = config.flag("ensure_weight_tying"),
      .tokens = read_trainable_tokens(config)};
  adapter.alpha_patterns = read_alpha_patterns(config);
  for (const Json& name : config.raw("target_parameters")) {
    if (name.is_string()) adapter.lora.targets.push_back(name);
  }
  adapter.lora.tokens =
      adapter.tokens.empty() ? std::vector<int64_t>() : adapter.tokens.begin()->second;
  if (const auto file = folder / kQuantizationFile; std::filesystem::exists(file)) {
    adapter.base_quantized_to = formats::ModelConfig(read_json_object(file), str(file))
                                    .need("quantize", codec::choice<formats::Packing>());
  }
  if (const auto file = folder / kChangesFile; std::filesystem::exists(file)) {
    adapter.base_changes = to_text(read_json_object(file));
  }
  if (config.mentions("sluice")) {
    const formats::ModelConfig own = config.section("sluice");
    adapter.base_identity = {own.need("base_checksum", codec::text()),
                             own.need("base_seed", codec::seed()),
                             own.need("peft_loads_base", codec::boolean()),
                             own.find("base_digest", codec::text()).value_or("")};
  }
  return adapter;
}

void AdapterConfig::write_to(const std::filesystem::path& folder) const {
  // Some readers take only a whole number for alpha.
  const std::optional<int64_t> whole = codec::integer(0).read(lora.alpha);
  Json json{{"peft_type", "LORA"},
            {"task_type", "CAUSAL_LM"},
            {"base_model_name_or_path", base},
            {"r", lora.rank},
            {"lora_alpha", whole ? Json(*whole) : Json(lora.alpha)},
            {"lora_dropout", lora.dropout},
            {"target_modules", Json::array()},
            {"fan_in_fan_out", transposed},
            {"use_rslora", lora.rank_stabilized},
            {"bias", "none"},
            {"inference_mode", true}};
  for (const std::string& name : lora.targets) {
    json[is_of_experts(name) ? "target_parameters" : "target_modules"].push_back(name);
  }
  if (!lora.train_also.empty()) json["modules_to_save"] = lora.train_also;
  if (ties_head) json["ensure_weight_tying"] = true;
  if (!tokens.empty()) json["trainable_token_indices"] = tokens;
  if (!excluded.empty()) json["exclude_modules"] = str(".*(", join(excluded, "|"), ").*");
  if (base_identity) {
    json["sluice"] = {{"base_checksum", base_identity->checksum},
                      {"base_seed", base_identity->seed},
                      {"peft_loads_base", base_identity->peft_loads}};
    if (!base_identity->digest.empty()) json["sluice"]["base_digest"] = base_identity->digest;
  }
  if (base_quantized_to) {
    replace_file(folder / kQuantizationFile,
                 to_text({{"quantize", name_of(*base_quantized_to)}}) + "\n");
  }
  if (base_changes != "{}")
    replace_file(folder / kChangesFile, to_text(Json::parse(base_changes), 2) + "\n");
  replace_file(folder / kFileName, to_text(json, 2) + "\n");
}

}  // namespace sluice::checkpoint
