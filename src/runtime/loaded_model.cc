#include "src/runtime/loaded_model.h"

#include <functional>
#include <numeric>
#include <utility>

#include "src/kernels/normal_table.h"
#include "src/models/transformers_model.h"

namespace sluice::runtime {

FoundModel find_model(World& world, const std::string& path,
                      const std::optional<std::string>& tokenizer,
                      std::optional<models::Implementation> implementation) {
  FoundModel found;
  found.source = ModelSource::deserialize(world.on_first_rank([&] {
    const ModelSource source =
        ModelSource::locate(path, tokenizer, data::HubFiles::kAll, implementation);
    found.origin = ModelOrigin::read(source.config_json, source.tokenizer, source.adapters);
    return source.serialize();
  }));
  world.together([&] { found.architecture = found.source.architecture(); });
  return found;
}

LoadedModel load_model(World& world, FoundModel found, const nn::DecoderOptions& options,
                       int64_t seed) {
  std::optional<LoadedModel> model;
  world.together([&] {
    const auto layout =
        std::make_shared<const plan::ModelLayout>(models::layout_of(found.architecture, options));
    const checkpoint::FileLayout& file_layout = found.architecture.file_layout;
    checkpoint::InitialState weights =
        found.verified
            ? checkpoint::InitialState::from_checkpoint(checkpoint::TensorMap::of_base(*layout),
                                                        found.verified)
            : found.source.open(*layout, found.architecture, seed, world.rank(), world.size());
    checkpoint::OtherParts others(file_layout,
                                  world.rank() == 0 ? found.source.weights : std::nullopt);
    model = {std::move(found), options, seed, layout, std::move(weights), std::move(others)};
    model->options = model->source.packed_as_stored(model->architecture, options, model->weights);
  });
  const nn::DecoderOptions as_stored = model->options;
  return with_options(world, std::move(*model), as_stored);
}

LoadedModel with_options(World& world, LoadedModel model, const nn::DecoderOptions& options) {
  world.together([&] {
    model.laid_out =
        std::make_shared<const plan::ModelLayout>(models::layout_of(model.architecture, options));
  });
  model.options = options;
  model.weights = model.weights.laid_out_as(checkpoint::TensorMap::of_base(model.layout()));
  return model;
}

checkpoint::InitialState LoadedModel::initial_state(const Device& device, int threads) const {
  const RandomKey key = RandomKey(seed).with("weights");
  checkpoint::InitialState base = weights;
  const bool is_worth_a_table = layout().count_parameters() > 16 * kernels::NormalTable::kValues;
  if (source.is_random() && !architecture.transformers && device.kind() == DeviceKind::kCuda &&
      is_worth_a_table) {
    base = checkpoint::InitialState::random(
        checkpoint::TensorMap::of_base(layout()), key,
        std::bind_front(&kernels::NormalTable::draw,
                        kernels::NormalTable(kernels::torch_device(device), threads)));
  }
  base = base.quantized();
  if (!options.lora.enabled) return base;
  return base.beside(base.new_adapters(checkpoint::TensorMap::of_trained(layout()), key,
                                       options.lora.tokens.value_or(std::vector<int64_t>())));
}

checkpoint::InitialState LoadedModel::state_at(
    const std::shared_ptr<const checkpoint::Checkpoint>& checkpoint) const {
  if (options.lora.enabled) require_base_of(checkpoint->folder(), weights);
  return checkpoint::InitialState::from_checkpoint(checkpoint::TensorMap::of_trained(layout()),
                                                   checkpoint);
}

std::optional<formats::Packing> LoadedModel::quantized_to() const {
  const bool rounds =
      options.quantization && (options.quantization->is_demanded || source.is_random());
  return rounds ? layout().packing() : std::nullopt;
}

void LoadedModel::require_same_quantization(const std::filesystem::path& checkpoint) const {
  const auto saved = checkpoint::AdapterConfig::find(checkpoint);
  if (!saved || saved->base_quantized_to == quantized_to()) return;
  throw InputError(str(checkpoint), " holds adapters for the base as it is with model.quantize=",
                   saved->base_quantized_to ? name_of(*saved->base_quantized_to) : "null",
                   ". Set that");
}

std::optional<checkpoint::AdapterConfig> LoadedModel::adapter(
    const std::string& base_digest) const {
  if (!options.lora.enabled) return std::nullopt;
  checkpoint::AdapterConfig config{
      .base = source.name,
      .lora = options.lora,
      .excluded = architecture.file_layout.other_parts,
      .base_quantized_to = quantized_to(),
      .base_identity = {{weights.checksum(), seed, source.is_plain_folder(), base_digest}}};
  if (architecture.transformers) {
    config.lora = architecture.transformers->tuning_for(options).lora;
    config.excluded = architecture.transformers->facts().towers;
  } else {
    config.lora.targets = nn::Decoder(architecture, options).lora_targets();
  }
  checkpoint::TensorMap::of_base(layout()).for_each([&](const plan::NamedTensor& it) {
    config.transposed |= it.transposed && it.shape.size() == 2;
  });
  checkpoint::TensorMap::of_trained(layout()).for_each([&](const plan::NamedTensor& tensor) {
    if (!tensor.name.ends_with(checkpoint::kAdapterTokenRows)) return;
    const std::string matrix = checkpoint::adapted_tensor(tensor.name);
    config.tokens[matrix.substr(0, matrix.rfind('.'))] = *options.lora.tokens;
  });
  return config;
}

std::string digest_of(World& world, const LoadedModel& model, std::optional<uint64_t> part,
                      const checkpoint::Progress& progress) {
  if (model.source.is_random()) return "";
  world.together([&] {
    if (!part) part = model.weights.digest(world.rank(), world.size(), progress);
  });
  const std::vector<uint64_t> parts = world.all_gather(*part);
  return checkpoint::Checksum::to_hex(std::accumulate(parts.begin(), parts.end(), uint64_t{0}));
}

}  // namespace sluice::runtime
