#include "src/runtime/loaded_model.h"

#include <functional>
#include <numeric>
#include <utility>

#include "src/kernels/normal_table.h"
#include "src/models/transformers_model.h"
#include "src/runtime/config_changes.h"

namespace sluice::runtime {

namespace {

EarlierAdapter open_start(const LoadedModel& model, const World& world) {
  const checkpoint::SavedAdapter saved =
      open_adapter(*model.source.start, model.architecture.file_layout, world.rank(), world.size());
  checkpoint::Checksum checksum;
  std::vector<float> piece(kMiB);
  for (const auto& [name, shape] : saved.shapes) {
    for (int64_t first = 0, end = plan::NamedTensor{.shape = shape}.elements(); first < end;
         first += kMiB) {
      const Buffer values{piece.data(), std::min(kMiB, end - first), DType::kFp32};
      saved.read(name, first, values);
      checksum.add(values);
    }
  }
  return {saved,
          model.source.with_start_merged().open(model.layout(), model.architecture, model.seed,
                                                world.rank(), world.size()),
          checkpoint::Checksum::to_hex(checksum.value())};
}

// Whatever the run did not train of it would be missing from the model, and from the export.
void require_all_trained(const checkpoint::SavedAdapter& saved, const plan::ModelLayout& layout) {
  const checkpoint::TensorMap trained = checkpoint::TensorMap::of_trained(layout);
  const checkpoint::TensorMap base = checkpoint::TensorMap::of_base(layout);
  for (const auto& [name, shape] : saved.shapes) {
    if (name.ends_with(checkpoint::kAdapterTokenRows)) continue;  // the run adds those tokens
    const bool is_matrix =
        name.ends_with(checkpoint::kAdapterDown) || name.ends_with(checkpoint::kAdapterUp);
    const std::string subject = checkpoint::adapted_tensor(name);
    const plan::NamedTensor* own = trained.find(name);
    const bool is_taken =
        is_matrix ? own != nullptr && own->shape == shape
                  : own != nullptr || base.find(subject) == nullptr ||  // as a tied head is not
                        trained.find(str(checkpoint::kAdapterPrefix, subject)) != nullptr;
    if (is_taken) continue;
    throw InputError("the adapter ", saved.folder, " of lora.start_from has ", name, " as [",
                     join(shape), "], which this run would not train. Name its module in ",
                     is_matrix ? "lora.targets" : "lora.train_also", ", or give the adapter as ",
                     "model.path to have it merged into the base");
  }
}

// Their whole names, the embedding's first.
std::vector<std::string> modules_trained_whole(const plan::ModelLayout& layout) {
  std::vector<std::string> modules;
  const checkpoint::TensorMap trained = checkpoint::TensorMap::of_trained(layout);
  checkpoint::TensorMap::of_base(layout).for_each([&](const plan::NamedTensor& tensor) {
    const std::string module = checkpoint::module_of(tensor.name);
    if (trained.find(str(checkpoint::kAdapterPrefix, tensor.name)) != nullptr &&
        std::ranges::count(modules, module) == 0) {
      modules.push_back(module);
    }
  });
  return modules;
}

}  // namespace

FoundModel find_model(World& world, const ModelRequest& request) {
  FoundModel found;
  found.source = ModelSource::deserialize(world.on_first_rank([&] {
    const ModelSource source = ModelSource::locate(request, data::HubFiles::kAll);
    found.origin = ModelOrigin::of(source);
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
    if (!model->source.start) return;
    model->start = open_start(*model, world);
    require_all_trained(model->start->saved, *layout);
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
  if (source.is_random() && !start && !architecture.transformers &&
      device.kind() == DeviceKind::kCuda && is_worth_a_table) {
    base = checkpoint::InitialState::random(
        checkpoint::TensorMap::of_base(layout()), key,
        std::bind_front(&kernels::NormalTable::draw,
                        kernels::NormalTable(kernels::torch_device(device), threads)));
  }
  base = base.quantized();
  if (!options.lora.enabled) return base;
  return base.beside((start ? start->merged : base)
                         .new_adapters(checkpoint::TensorMap::of_trained(layout()), key,
                                       options.lora.tokens.value_or(std::vector<int64_t>()),
                                       start ? start->saved : checkpoint::SavedAdapter()));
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
      .base_changes = to_text(changes_between(source.stored_config, source.config)),
      .base_identity = {{weights.checksum(), seed, source.is_plain_folder(), base_digest}}};
  if (start && start->saved.config.base_identity)  // its seed has made a random base
    config.base_identity->seed = start->saved.config.base_identity->seed;
  if (architecture.transformers) {
    config.lora = architecture.transformers->tuning_for(options).lora;
    config.excluded = architecture.transformers->facts().towers;
  } else {
    config.lora.targets = nn::Decoder(architecture, options).lora_targets();
  }
  const checkpoint::TensorMap base = checkpoint::TensorMap::of_base(layout());
  base.for_each([&](const plan::NamedTensor& it) {
    config.transposed |= it.transposed && it.shape.size() == 2;
  });
  config.lora.train_also = modules_trained_whole(layout());
  config.ties_head = base.find(checkpoint::kHeadName) == nullptr &&
                     config.lora.trains_whole(checkpoint::module_of(base.front().name));
  if (config.ties_head)
    config.lora.train_also.push_back(checkpoint::module_of(checkpoint::kHeadName));
  checkpoint::TensorMap::of_trained(layout()).for_each([&](const plan::NamedTensor& tensor) {
    if (!tensor.name.ends_with(checkpoint::kAdapterTokenRows)) return;
    const std::string matrix = checkpoint::adapted_tensor(tensor.name);
    config.tokens[checkpoint::module_of(matrix)] = *options.lora.tokens;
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
