#include "src/train/model_options.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "sluice/core/log.h"
#include "src/data/corpus.h"
#include "src/kernels/fp8.h"

namespace sluice::train {
namespace {

int group_size(int64_t degree, int64_t heads, int ranks) {
  std::vector<int> valid;
  for (int size = 1; size <= ranks; ++size) {
    if (ranks % size == 0 && heads % size == 0) valid.push_back(size);
  }
  if (std::ranges::count(valid, degree) > 0) return narrow<int>(degree);
  throw InputError("train.sequence_parallel is ", degree, ", but it must divide both the ", ranks,
                   " rank(s) and the model's ", heads, " heads; expected one of ", join(valid));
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
  refuse_if(config.train.deterministic, "train.deterministic", "Remove the key");
  refuse_if(config.objective.router_loss.value_or(architecture.router_loss) > 0,
            "the experts' balancing loss", "Set objective.router_loss=0");
}

}  // namespace

runtime::ExportKind export_kind(const runtime::ModelSource& source, const config::Config& config) {
  if (!config.lora.enabled) return runtime::ExportKind::kModel;
  const bool merged = config.exported.merge_lora || !source.is_plain_folder();
  return merged ? runtime::ExportKind::kMerged : runtime::ExportKind::kAdapters;
}

models::Architecture with_dropout(models::Architecture architecture, const config::Config& config) {
  if (config.objective.type != objectives::ObjectiveType::kLm) architecture.set_dropout(0);
  if (config.model.dropout) architecture.set_dropout(static_cast<float>(*config.model.dropout));
  return architecture;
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
  if (!architecture.transformers && !config.model.freeze.empty()) {
    throw InputError(
        "model.freeze needs transformers' layers. Set model.implementation=transformers");
  }
  const std::optional<config::Precision> precision = config.train.precision;
  const bool fp8 = precision == config::Precision::kFp8;
  const std::optional<nn::Quantization> quantization = quantization_of(architecture, config);
  return {
      .device = device,
      .precision = config.optimizer.precision_for(
          precision ? std::optional(config::dtype_of(*precision)) : std::nullopt, device),
      .sequence_length = sequence_length_of(architecture, config),
      .deterministic = config.train.deterministic,
      .lora = config.lora,
      .state = config.optimizer.state,
      .sequences_per_row = config.objective.record_use() == data::RecordUse::kPairs ? 2 : 1,
      .sequence_parallel = group_size(config.train.sequence_parallel, architecture.heads(), ranks),
      .shadow = config.objective.shadow_weights(config.lora.enabled),
      .fp8 = fp8,
      .stores_fp8 = fp8 && config.lora.enabled && !quantization &&
                    config.plan_request().generation.sequences == 0,
      .quantization = quantization,
      .router_loss = router_loss_of(architecture, config),
      .frozen = config.model.freeze};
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
          /*mutes_other_ranks=*/true};
}

}  // namespace sluice::train
