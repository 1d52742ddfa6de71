#include "src/train/model_options.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>
#include <vector>

#include "sluice/core/log.h"
#include "src/data/corpus.h"
#include "src/kernels/fp8.h"

namespace sluice::train {
namespace {

int group_size(const char* key, int64_t degree, int ranks, int64_t count, const char* things) {
  std::vector<int> valid;
  for (int size = 1; size <= ranks; ++size) {
    if (ranks % size == 0 && count % size == 0) valid.push_back(size);
  }
  if (std::ranges::count(valid, degree) > 0) return narrow<int>(degree);
  throw InputError(key, " is ", degree, ", but it must divide both the ", ranks,
                   " rank(s) and the model's ", count, " ", things, "; expected one of ",
                   join(valid));
}

int expert_group_size(const models::Architecture& architecture, const config::Config& config,
                      int ranks) {
  if (config.train.expert_parallel == 1) return 1;
  const nn::ExpertsSpec* experts = architecture.experts();
  if (experts == nullptr) {
    throw InputError("train.expert_parallel is ", config.train.expert_parallel, ", but this ",
                     architecture.model_type, " model has no experts. Remove the key");
  }
  return group_size("train.expert_parallel", config.train.expert_parallel, ranks,
                    experts->rule.experts, "experts");
}

// Weights that are all trained are expanded as they are loaded.
std::optional<nn::Quantization> quantization_of(const models::Architecture& architecture,
                                                const config::Config& config) {
  const std::optional<formats::Packing> asked = config.model.quantize;
  const std::optional<formats::Packing> stored = architecture.packing;
  if (asked && stored && asked != stored) {
    throw InputError("model.quantize is ", name_of(*asked), ", but the model is in ",
                     name_of(*stored), " already. Remove the key, and it stays so");
  }
  if (asked) return nn::Quantization{*asked, /*is_demanded=*/true};
  if (stored) return nn::Quantization{*stored};
  return std::nullopt;
}

double router_loss_of(const models::Architecture& architecture, const config::Config& config) {
  const double weight = config.objective.router_loss.value_or(architecture.router_loss);
  if (config.objective.router_loss > 0 && architecture.experts() == nullptr) {
    throw InputError("objective.router_loss is set, but the model has no experts. Remove the key");
  }
  return weight;
}

void require_only_what_hooks_have(const models::Architecture& architecture,
                                  const config::Config& config) {
  const auto refuse_if = [&](bool is_asked, const char* setting, const char* remedy) {
    if (!is_asked) return;
    throw InputError(setting, " needs Sluice's native layers, but this ", architecture.model_type,
                     " model runs on transformers' own. ", remedy);
  };
  refuse_if(config.train.precision == config::Precision::kFp8, "train.precision=fp8", "Use bf16");
  refuse_if(config.model.quantize.has_value(), "model.quantize", "Remove the key");
  refuse_if(config.train.sequence_parallel > 1, "train.sequence_parallel", "Remove the key");
  refuse_if(config.train.expert_parallel > 1, "train.expert_parallel", "Remove the key");
  refuse_if(config.train.deterministic, "train.deterministic", "Remove the key");
  refuse_if(config.objective.router_loss.value_or(architecture.router_loss) > 0,
            "the experts' balancing loss", "Set objective.router_loss=0");
}

// Each pattern of model.freeze, and each name of lora.train_also, must mean something.
void require_names_fit(const models::Architecture& architecture, const config::Config& config,
                       const plan::ModelLayout& layout) {
  std::vector<std::string> names = architecture.file_layout.other_parts;
  names.emplace_back(checkpoint::kHeadName);
  checkpoint::TensorMap::of_base(layout).for_each(
      [&](const auto& it) { names.push_back(it.name); });
  const auto require = [&](const char* key, const std::string& given, const auto& matches) {
    if (std::ranges::any_of(names, matches)) return;
    throw InputError(key, " has ", to_text(given), ", which names no parameter. Parameters have ",
                     "names such as ", layout.units[0].tensors()[0].name, " and ",
                     names[names.size() / 2]);
  };
  for (const std::string& pattern : config.model.freeze)
    require("model.freeze", pattern, std::bind_front(nn::matches_parts, pattern));
  for (const std::string& module : config.lora.train_also) {
    require("lora.train_also", module,
            [&](const std::string& it) { return checkpoint::module_of(it).ends_with(module); });
  }
  if (layout.count_trained_parameters() == 0)
    throw InputError("model.freeze leaves nothing to train. Name fewer parameters");
}

// A matrix decays as a whole.
void require_no_decay_of_held(const config::Config& config, const plan::ModelLayout& layout) {
  if (config.optimizer.weight_decay == 0) return;
  for (const plan::UnitLayout& unit : layout.units) {
    for (const plan::Parameter& parameter : unit.parameters) {
      const auto held = std::ranges::find_if(parameter.tensors, &plan::NamedTensor::is_held);
      if (held == parameter.tensors.end() || !parameter.decays()) continue;
      throw InputError(
          "model.freeze names ", held->name, ", which shares a matrix with ",
          "projections that decay. Freeze those too, set optimizer.weight_decay=0, or ",
          "set model.implementation=transformers");
    }
  }
}

// DPO and GRPO compare one pass with another, so they have no dropout unless model.dropout asks.
models::Architecture with_dropout(models::Architecture architecture, const config::Config& config) {
  if (config.objective.type != objectives::ObjectiveType::kLm) architecture.set_dropout(0);
  if (config.model.dropout) architecture.set_dropout(static_cast<float>(*config.model.dropout));
  return architecture;
}

}  // namespace

runtime::ModelRequest model_request(const config::Config& config) {
  const config::ModelSettings& model = config.model;
  return {.path = model.path,
          .tokenizer = model.tokenizer,
          .implementation = model.implementation,
          .start_from = config.lora.enabled ? config.lora.start_from : std::nullopt,
          .config = model.config,
          .add_tokens = model.add_tokens,
          .cache = config.data.cache};
}

config::Config with_adapters_settings(config::Config config, const runtime::ModelSource& source) {
  if (!source.start) return config;
  const checkpoint::AdapterConfig saved = checkpoint::AdapterConfig::read(*source.start);
  if (!saved.alpha_patterns.empty()) {
    throw InputError("the adapter ", *source.start,
                     " of lora.start_from has an alpha_pattern, and a ",
                     "run has one alpha. Give it as model.path to have it merged into the base");
  }
  checkpoint::LoraConfig& lora = config.lora;
  const auto adopt = [&](const char* key, auto member) {
    if (lora.*member != checkpoint::LoraConfig().*member && lora.*member != saved.lora.*member) {
      throw InputError(key, " is ", to_text(lora.*member), ", but the adapter of lora.start_from ",
                       "has ", to_text(saved.lora.*member), ". Remove the key");
    }
    lora.*member = saved.lora.*member;
  };
  adopt("lora.rank", &checkpoint::LoraConfig::rank);
  adopt("lora.alpha", &checkpoint::LoraConfig::alpha);
  adopt("lora.rslora", &checkpoint::LoraConfig::rank_stabilized);
  const auto sorted = [](const std::vector<std::string>& one,
                         const std::vector<std::string>& other) {
    std::set all(one.begin(), one.end());
    all.insert(other.begin(), other.end());
    return std::vector(all.begin(), all.end());
  };
  if (lora.targets.empty()) lora.targets = sorted(saved.lora.targets, {});
  lora.train_also = sorted(lora.train_also, saved.lora.train_also);
  if (!config.model.quantize) config.model.quantize = saved.base_quantized_to;
  if (!config.model.path) config.model.path = source.name;
  return config;
}

runtime::ExportKind export_kind(const runtime::ModelSource& source, const config::Config& config) {
  if (!config.lora.enabled) return runtime::ExportKind::kModel;
  const bool merged = config.exported.merge_lora || !source.is_plain_folder();
  return merged ? runtime::ExportKind::kMerged : runtime::ExportKind::kAdapters;
}

int64_t sequence_length_of(const models::Architecture& architecture, const config::Config& config) {
  const int64_t limit = architecture.max_positions;
  const bool generates = config.objective.type == objectives::ObjectiveType::kGrpo;
  const int64_t answer = generates ? config.objective.sampling.max_new_tokens : 0;
  const int64_t length =
      config.data.sequence_length.value_or(data::automatic_sequence_length(answer + 1, limit));
  if (length > limit) {
    const std::string finding =
        str("data.sequence_length is ", length, ", but the model has ", limit, " positions");
    if (!architecture.longer_rows_work) throw InputError(finding, ". Lower it");
    log::warning(finding, ". It has not been trained on the ones beyond");
  }
  if (answer >= length) {
    throw InputError("objective.max_new_tokens is ", answer, ", which leaves a prompt no room in ",
                     "the ", length, " of data.sequence_length. Change one of them");
  }
  return length;
}

nn::DecoderOptions options_of(const models::Architecture& architecture,
                              const config::Config& config, DeviceKind device, int ranks) {
  if (architecture.transformers) require_only_what_hooks_have(architecture, config);
  const std::optional<config::Precision> precision = config.train.precision;
  const bool fp8 = precision == config::Precision::kFp8;
  const std::optional<nn::Quantization> quantization = quantization_of(architecture, config);
  nn::DecoderOptions options{
      .device = device,
      .precision = config.optimizer.precision_for(
          precision ? std::optional(config::dtype_of(*precision)) : std::nullopt, device),
      .sequence_length = sequence_length_of(architecture, config),
      .deterministic = config.train.deterministic,
      .lora = config.lora,
      .state = config.optimizer.state,
      .sequences_per_row = config.objective.record_use() == data::RecordUse::kPairs ? 2 : 1,
      .sequence_parallel = group_size("train.sequence_parallel", config.train.sequence_parallel,
                                      ranks, architecture.heads(), "heads"),
      .expert_parallel = expert_group_size(architecture, config, ranks),
      .shadow = config.objective.shadow_weights(config.lora.starts_as_base()),
      .fp8 = fp8,
      .stores_fp8 = fp8 && config.lora.enabled && !quantization && config.lora.train_also.empty() &&
                    config.plan_request().generation.sequences == 0,
      .quantization = quantization,
      .router_loss = router_loss_of(architecture, config),
      .frozen = config.model.freeze};
  if (!config.model.freeze.empty() || (config.lora.enabled && !config.lora.train_also.empty())) {
    const plan::ModelLayout layout = models::layout_of(architecture, options);
    require_names_fit(architecture, config, layout);
    require_no_decay_of_held(config, layout);
  }
  return options;
}

runtime::LoadedModel load_model_for(World& world, const Device& device,
                                    const config::Config& config, runtime::FoundModel found,
                                    Use use) {
  found.architecture = with_dropout(std::move(found.architecture), config);
  nn::DecoderOptions options;
  world.together([&] {
    const int64_t vocabulary = found.architecture.embedding.vocabulary;
    config.objective.sampling.validate(vocabulary);
    config.samples.sampling.validate(vocabulary);
    options = options_of(found.architecture, config, device.kind(), world.size());
    if (use == Use::kGenerating) {
      options.state.reset();
      options.fp8 = options.stores_fp8 = false;
    }
    if (options.fp8) kernels::require_fp8(kernels::torch_device(device));
  });
  return runtime::load_model(world, std::move(found), options, config.train.seed);
}

runtime::Runtime::Settings runtime_settings(const config::Config& config) {
  return {config.optimizer, config.scaler, config.memory, config.train.timeout,
          /*is_command=*/true};
}

}  // namespace sluice::train
