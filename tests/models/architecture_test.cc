// tests/e2e checks what each family computes against transformers.
#include "src/models/architecture.h"

#include <string>
#include <variant>
#include <vector>

#include <gmock/gmock.h>

#include "tests/support/errors.h"
#include "tests/support/tiny_models.h"

namespace sluice::models {
namespace {

using testing::ElementsAre;

Json changed(const std::string& model_type, const char* changes) {
  Json config = tiny_config(model_type);
  config.update(Json::parse(changes));
  return config;
}

const nn::AttentionSpec& attention_in(const nn::LayerSpec& layer) {
  return std::get<nn::AttentionSpec>(layer.at(0).sublayer);
}

std::vector<int64_t> windows_of(const Json& config) {
  const Architecture model = architecture_from(config);
  std::vector<int64_t> windows;
  windows.reserve(model.layers.size());
  for (const nn::LayerSpec& layer : model.layers) windows.push_back(attention_in(layer).window);
  return windows;
}

// Every number that RoPE's tables are made from, layer after layer.
std::vector<double> angles_of(const Architecture& model) {
  std::vector<double> all;
  for (const nn::LayerSpec& layer : model.layers) {
    const auto& rope = attention_in(layer).rope;
    if (!rope) continue;
    all.insert(all.end(), {rope->amplitude, rope->query_growth});
    all.insert(all.end(), rope->frequencies.begin(), rope->frequencies.end());
    all.insert(all.end(), rope->long_frequencies.begin(), rope->long_frequencies.end());
  }
  return all;
}

TEST(ArchitectureTest, GivesWindowsToTheFamilysOwnLayers) {
  const char* const six = R"({"num_hidden_layers": 6})";
  EXPECT_THAT(windows_of(changed("llama", six)), ElementsAre(0, 0, 0, 0, 0, 0));
  EXPECT_THAT(windows_of(changed("gemma2", six)), ElementsAre(5, 0, 5, 0, 5, 0));
  EXPECT_THAT(windows_of(changed("gemma3_text", six)), ElementsAre(5, 5, 5, 5, 5, 0));
  EXPECT_THAT(windows_of(changed("olmo3", six)), ElementsAre(5, 5, 5, 0, 5, 5));
  EXPECT_THAT(
      windows_of(changed("olmo3", R"({"layer_types": ["full_attention", "sliding_attention"]})")),
      ElementsAre(0, 5));
  EXPECT_THAT(windows_of(changed("mistral", R"({"sliding_window": null})")), ElementsAre(0, 0));
}

TEST(ArchitectureTest, SetsOnlyTheDropoutsThatAFamilyHas) {
  for (const std::string type : {"gpt2", "phi3", "llama"}) {
    Architecture model = architecture_from(tiny_config(type));
    model.set_dropout(0.5F);
    EXPECT_EQ(attention_in(model.layers[0]).dropout, 0.5F);
    EXPECT_EQ(model.layers[1][1].dropout.value_or(0), type == "llama" ? 0 : 0.5F);
    EXPECT_EQ(model.embedding.dropout.value_or(0), type == "gpt2" ? 0.5F : 0);
  }
}

TEST(ArchitectureTest, AnExportKeepsItsAnglesInBothSpellingsAndUnderALongerLimit) {
  const char* const yarn =
      R"({"num_hidden_layers": 6, "rope_theta": 300,
      "rope_scaling": {"rope_type": "yarn", "type": null, "factor": 4}})";
  std::vector<Json> configs{
      changed("llama", yarn), changed("gemma3_text", yarn), changed("olmo3", yarn),
      changed("gemma3_text", R"({"rope_parameters": {"sliding_attention": {"rope_theta": 70}}})"),
      changed("phi3", R"({"partial_rotary_factor": 0.25, "original_max_position_embeddings": 16,
          "rope_parameters": {"rope_type": "longrope",
                              "short_factor": [1, 2], "long_factor": [3, 4]}})")};
  for (const std::string& type : list_model_types()) configs.push_back(tiny_config(type));
  for (const Json& config : configs) {
    SCOPED_TRACE(to_text(config));
    const Architecture model = architecture_from(config);
    const auto longer =
        model.longer_rows_work ? std::optional(2 * model.max_positions) : std::nullopt;
    Json saved = model.config_for_export(config, longer);
    EXPECT_EQ(architecture_from(saved).max_positions, longer.value_or(model.max_positions));
    EXPECT_EQ(angles_of(architecture_from(saved)), angles_of(model));
    saved.erase("rope_parameters");
    EXPECT_EQ(angles_of(architecture_from(saved)), angles_of(model));
  }
}

TEST(ArchitectureTest, AWrappedTextModelHasTheFilesNamesAndTheOuterTie) {
  Json config = tiny_config("mistral3");
  EXPECT_FALSE(architecture_from(config).head.tied);
  config["tie_word_embeddings"] = true;
  const Architecture model = architecture_from(config);
  EXPECT_TRUE(model.head.tied);
  EXPECT_EQ(model.file_layout.stored_name(model.prefix + "norm.weight"),
            "language_model.model.norm.weight");
  EXPECT_EQ(model.file_layout.name_in_other_parts("model.vision_tower.x"), "vision_tower.x");
  EXPECT_EQ(model.file_layout.name_in_other_parts("language_model.lm_head.weight"), std::nullopt);
}

TEST(ArchitectureTest, RefusesWhatItWouldComputeInAnotherWay) {
  struct Case {
    const char* model_type;
    const char* changes;
    const char* words;
  };
  for (const Case& it : std::vector<Case>{
           {"bert", "{}", "The native ones are gemma2, "},
           {"llama", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {"llama", R"({"rope_parameters": {"full_attention": {}}})", "differs between layers"},
           {"llama", R"({"hidden_size": null})", "hidden_size is missing"},
           {"qwen3", R"({"num_key_value_heads": 3})", "do not suit"},
           {"gemma2", R"({"hidden_activation": "relu"})", "\"relu\""},
           {"gemma2", R"({"layer_types": ["full_attention"]})", "layer 1"},
           {"gemma2", R"({"final_logit_softcapping": "30"})", "final_logit_softcapping"},
           {"gemma3_text", R"({"use_bidirectional_attention": true})", "causal"},
           {"gemma3_text", R"({"rope_parameters": {"rope_theta": 5}})", "sliding_attention"},
           {"gemma3_text", R"({"rope_scaling": {"type": "linear", "factor": 8}})", "rope_type"},
           {"gemma3", R"({"architectures": ["Gemma3ForSequenceClassification"]})", "not a causal"},
           {"mistral3", R"({"text_config": {"model_type": "mistral4"}})", "mistral4"},
           {"mistral3", R"({"text_config": {"model_type": "gemma3"}})", "text_config"},
           {"phi3", R"({"rope_scaling": {"type": "su", "short_factor": [1]}})", "expected 8"},
           {"mixtral", R"({"router_jitter_noise": 0.1})", "router_jitter_noise"},
           {"olmoe", R"({"clip_qkv": 8})", "clip_qkv"},
           {"qwen3_moe", R"({"num_experts": 513})", "512"},
           {"qwen3_moe", R"({"num_experts_per_tok": 7})", "num_experts_per_tok"},
           {"glm4_moe", R"({"n_group": 4})", "n_group"},
           {"llama", R"({"quantization_config": {"quant_method": "awq"}})", "(awq)"},
           {"llama", R"({"quantization_config": {"load_in_8bit": true}})", "8-bit"},
           {"llama", R"({"quantization_config": {"load_in_4bit": true}})", "(fp4)"},
           {"smollm3", R"({"no_rope_layers": [1]})", "layer 1"}}) {
    EXPECT_THAT([&] { architecture_from(changed(it.model_type, it.changes)); },
                throws<InputError>("config.json", it.words));
  }
}

}  // namespace
}  // namespace sluice::models
