#include "src/runtime/model_source.h"

#include <strings.h>

#include <algorithm>
#include <utility>

#include "sluice/core/error.h"
#include "src/checkpoint/directory.h"
#include "src/checkpoint/model_reader.h"
#include "src/data/added_tokens.h"
#include "src/data/tokenizer_files.h"
#include "src/formats/weight_files.h"
#include "src/models/transformers_model.h"
#include "src/nn/decoder.h"
#include "src/runtime/config_changes.h"

namespace sluice::runtime {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxAdapters = 64;
constexpr auto kTransformers = models::Implementation::kTransformers;

// A model's name, and the setting that gave it.
struct Mention {
  std::string name;
  std::string key;

  fs::path locate(data::HubFiles files) const {
    const fs::path path = data::locate_model(name, files, key);
    return checkpoint::find_checkpoint(path).value_or(path);
  }
};

// A model that is not an adapter.
ModelSource source_at(const fs::path& path, const std::string& key) {
  if (!fs::is_directory(path)) {
    if (strcasecmp(path.extension().c_str(), ".json") == 0) return ModelSource::of_config(path);
    throw InputError(key, " is the file ", path, "; expected a model's folder, or a bare ",
                     "config.json for random weights");
  }
  if (!fs::exists(path / "config.json")) {
    throw InputError(key, " is ", path, ", which has no config.json; expected a folder that ",
                     "transformers or PEFT saved, or a checkpoint");
  }
  ModelSource source = ModelSource::of_config(path / "config.json");
  source.weights = path;
  source.tokenizer = path;
  return source;
}

// Follows adapters to their base. `chain` begins with the model's own name, and gets the others.
ModelSource follow_adapters(std::vector<Mention>& chain, std::optional<std::string> base) {
  const fs::path outermost = chain[0].locate(data::HubFiles::kDescription);
  fs::path path = outermost;
  std::vector<fs::path> adapters;
  while (const std::optional<checkpoint::AdapterConfig> adapter =
             checkpoint::AdapterConfig::find(path)) {
    adapters.insert(adapters.begin(), path);
    if (formats::has_model_weights(path)) break;  // it lies beside its base
    if (adapters.size() > kMaxAdapters) {
      throw InputError(str(outermost), " rests on more than ", kMaxAdapters, " adapters. Check ",
                       "that base_model_name_or_path in ", path, " does not lead in a circle");
    }
    chain.push_back(base ? Mention{*std::exchange(base, std::nullopt), "--base"}
                         : Mention{adapter->base, str("the base of the adapter ", path)});
    path = chain.back().locate(data::HubFiles::kDescription);
  }

  ModelSource source = source_at(path, chain.back().key);
  source.name = fs::exists(chain[0].name) ? fs::canonical(outermost).string() : chain[0].name;
  source.adapters = adapters;
  if (fs::exists(outermost / models::kBuffersFile)) source.implementation = kTransformers;
  return source;
}

ModelSource follow_start(std::vector<Mention>& chain, const ModelRequest& request) {
  const Mention mention{*request.start_from, "lora.start_from"};
  const fs::path start = mention.locate(data::HubFiles::kDescription);
  const std::optional<checkpoint::AdapterConfig> adapter = checkpoint::AdapterConfig::find(start);
  if (!adapter) {
    throw InputError("lora.start_from is ", start, ", which has no adapter_config.json. A whole ",
                     "model goes in model.path");
  }
  if (!request.path) chain.push_back({adapter->base, str("the base of the adapter ", start)});
  ModelSource source = follow_adapters(chain, std::nullopt);
  if (!source.adapters.empty() && checkpoint::is_same_place(source.adapters.back(), start)) {
    throw InputError("model.path has the adapter of lora.start_from merged in, so that would ",
                     "count twice. Give its base as model.path, or remove that key");
  }
  source.start = start;
  chain.push_back(mention);
  return source;
}

// The config of the model that an adapter was trained on. PEFT notes a grown vocabulary only by
// saving the whole embedding.
Json config_under(const fs::path& adapter, const Json& base) {
  Json config =
      with_changes(base, Json::parse(checkpoint::AdapterConfig::read(adapter).base_changes));
  if (!fs::exists(adapter / formats::kAdapterWeightsFile)) return config;
  const formats::SafetensorsReader file(adapter / formats::kAdapterWeightsFile);
  for (const auto& [name, tensor] : file.tensors()) {
    const bool has_all_tokens = name.ends_with(checkpoint::kHeadName) ||
                                name.ends_with("embed_tokens.weight") ||
                                name.ends_with("embed_tokens.base_layer.weight");
    const std::optional<int64_t> vocabulary = vocabulary_in(config);
    if (has_all_tokens && vocabulary && tensor.shape.size() == 2 && tensor.shape[0] > *vocabulary)
      config = with_vocabulary(config, tensor.shape[0]);
  }
  return config;
}

std::shared_ptr<const checkpoint::Checkpoint> verified(const fs::path& folder, int share,
                                                       int shares) {
  auto checkpoint = std::make_shared<const checkpoint::Checkpoint>(folder);
  checkpoint->verify(share, shares);
  return checkpoint;
}

// A model at some point in the growth of its vocabulary.
struct Stage {
  models::Architecture architecture;
  checkpoint::TensorMap tensors;
};

checkpoint::InitialState open_innermost(const ModelSource& source, const Stage& stage, int64_t seed,
                                        int share, int shares) {
  const auto& [architecture, tensors] = stage;
  const std::optional<fs::path>& weights = source.weights;
  if (weights && checkpoint::find_checkpoint(*weights))
    return checkpoint::InitialState::from_checkpoint(tensors, verified(*weights, share, shares));
  const std::vector<fs::path> adapters = source.with_start_merged().adapters;
  const auto base_identity =
      adapters.empty() ? std::nullopt : checkpoint::AdapterConfig::read(adapters[0]).base_identity;
  if (base_identity) seed = base_identity->seed;
  if (architecture.transformers) {
    return checkpoint::InitialState::from_reader(
        tensors, models::piecewise([model = architecture.transformers, seed](
                                       const std::string& it) { return model->read(it, seed); }));
  }
  return weights
             ? checkpoint::InitialState::from_folder(tensors, *weights, architecture.file_layout)
             : checkpoint::InitialState::random(tensors, RandomKey(seed).with("weights"));
}

// Adapters have learned to go with the base as it was rounded.
checkpoint::InitialState rounded(const checkpoint::InitialState& state, const Stage& stage,
                                 formats::Packing packing) {
  const nn::Decoder packed(
      stage.architecture,
      {.sequence_length = 1, .state = std::nullopt, .quantization = {{packing}}});
  return state.laid_out_as(checkpoint::TensorMap::of_base(packed.layout()))
      .quantized()
      .laid_out_as(stage.tensors);
}

}  // namespace

// The names in a checkpoint are those of the implementation that wrote it.
ModelSource ModelSource::of_config(const fs::path& config_json) {
  const formats::ModelConfig config(read_json_object(config_json), str(config_json));
  const bool is_native = std::ranges::count(models::list_model_types(),
                                            config.need("model_type", codec::text())) > 0 &&
                         !fs::exists(config_json.parent_path() / models::kBuffersFile);
  ModelSource source{.config_json = config_json,
                     .implementation = is_native ? models::Implementation::kNative : kTransformers};
  source.config = source.stored_config = config.object();
  return source;
}

ModelSource ModelSource::locate(const ModelRequest& request, data::HubFiles files) {
  std::vector<Mention> chain;
  if (request.path) chain.push_back({*request.path, "model.path"});
  ModelSource source =
      request.start_from ? follow_start(chain, request) : follow_adapters(chain, request.base);
  source.implementation = request.implementation.value_or(source.implementation);
  const Json asked = Json::parse(request.config);
  if (files == data::HubFiles::kAll) {
    // A refusal should not come after a long download.
    if (asked.empty()) source.described();
    for (const Mention& mention : chain) mention.locate(files);
  }
  for (const fs::path& adapter : source.with_start_merged().adapters) {
    if (!data::tokenizer_files(adapter).empty()) source.tokenizer = adapter;
    source.config = config_under(adapter, source.config);
  }
  source.config = amended(source.config, asked);
  if (request.tokenizer == data::kByteTokenizer) {
    source.tokenizer = request.tokenizer;
  } else if (request.tokenizer) {
    source.tokenizer =
        data::locate_model(*request.tokenizer, data::HubFiles::kDescription, "model.tokenizer");
  }
  if (request.add_tokens.empty()) return source;

  const auto [tokenizer, ids] =
      data::add_tokens(source.tokenizer, request.add_tokens, request.cache);
  source.tokenizer = tokenizer;
  source.added_tokens = ids;
  if (const int64_t needed = std::ranges::max(ids) + 1;
      needed > source.described().embedding.vocabulary) {
    source.config = with_vocabulary(source.config, needed);
  }
  return source;
}

// A path may hold any byte but this one.
std::string ModelSource::serialize() const {
  std::vector<std::string> parts{
      to_text(Json::array({implementation, stored_config, config, added_tokens})),
      name,
      config_json,
      weights.value_or(""),
      tokenizer.value_or(""),
      start.value_or("")};
  parts.insert(parts.end(), adapters.begin(), adapters.end());
  return join(parts, std::string(1, '\0'));
}

ModelSource ModelSource::deserialize(const std::string& text) {
  std::istringstream stream(text);
  const auto next = [&] {
    std::string part;
    std::getline(stream, part, '\0');
    return part.empty() ? std::nullopt : std::optional(part);
  };
  const Json values = Json::parse(next().value());
  ModelSource source{.name = next().value_or(""),
                     .config_json = next().value_or(""),
                     .weights = next(),
                     .tokenizer = next(),
                     .start = next(),
                     .added_tokens = values[3],
                     .implementation = values[0]};
  source.stored_config = values[1];
  source.config = values[2];
  while (const std::optional<std::string> adapter = next()) source.adapters.emplace_back(*adapter);
  return source;
}

ModelSource ModelSource::with_start_merged() const {
  ModelSource merged = *this;
  if (start) merged.adapters.push_back(*std::exchange(merged.start, std::nullopt));
  return merged;
}

checkpoint::InitialState ModelSource::open(const plan::ModelLayout& model,
                                           const models::Architecture& architecture, int64_t seed,
                                           int share, int shares) const {
  const Stage last{architecture, checkpoint::TensorMap::of_base(model)};
  const auto stage_of = [&](const Json& earlier) {
    if (vocabulary_in(earlier) == vocabulary_in(config)) return Stage(last);
    ModelSource smaller = *this;
    smaller.config = with_vocabulary(config, vocabulary_in(earlier));
    const models::Architecture own = smaller.architecture();
    return Stage{own,
                 checkpoint::TensorMap::of_base(models::layout_of(own, {.sequence_length = 1}))};
  };
  // Random weights are drawn for any number of tokens.
  const auto grown = [&](const checkpoint::InitialState& state, const Stage& stage) {
    return weights ? state.grown_to(stage.tensors) : state.laid_out_as(stage.tensors);
  };

  checkpoint::InitialState state =
      open_innermost(*this, weights ? stage_of(stored_config) : last, seed, share, shares);
  Json so_far = stored_config;
  for (const fs::path& folder : adapters) {
    so_far = config_under(folder, so_far);
    const Stage stage = stage_of(so_far);
    const checkpoint::SavedAdapter saved =
        open_adapter(folder, architecture.file_layout, share, shares);
    state = grown(state, stage);
    if (share == 0)
      require_base_of(folder, state, [&] { return checkpoint::Checksum::to_hex(state.digest()); });
    if (const auto packing = saved.config.base_quantized_to)
      state = rounded(state, stage, *packing);
    state = state.merged_with({stage.tensors, saved});
  }
  return grown(state, last);
}

checkpoint::SavedAdapter open_adapter(const fs::path& folder,
                                      const checkpoint::FileLayout& file_layout, int share,
                                      int shares) {
  return checkpoint::find_checkpoint(folder)
             ? checkpoint::SavedAdapter::in_checkpoint(verified(folder, share, shares))
             : checkpoint::SavedAdapter::in_folder(folder, file_layout);
}

models::Architecture ModelSource::described() const {
  ModelSource bare = *this;
  bare.weights.reset();
  return bare.architecture();
}

models::Architecture ModelSource::architecture() const {
  const formats::ModelConfig own(
      config, str(config_json, config != stored_config ? " with the run's changes" : ""));
  if (implementation == kTransformers) return models::transformers_architecture(own, weights);
  models::Architecture model = models::architecture_of(own);
  // transformers' configs of such models tie by default, and write that down even beside a head of
  // its own, which they then go on using. So the weights decide, unless the config says not to tie.
  if (model.file_layout.renamed.empty() || !own.flag("tie_word_embeddings", true) || !weights ||
      !formats::has_model_weights(*weights)) {
    return model;
  }
  const bool has_own_head = checkpoint::has_own_head(
      *weights, model.prefix + model.embedding.name + ".weight", model.file_layout);
  return models::architecture_of(own.with({{"tie_word_embeddings", !has_own_head}}));
}

nn::DecoderOptions ModelSource::packed_as_stored(const models::Architecture& model,
                                                 nn::DecoderOptions options,
                                                 const checkpoint::InitialState& state) const {
  if (!options.quantization || is_random()) return options;
  if (options.quantization->is_demanded) {
    const auto is_on_quantized = [&](const fs::path& it) {
      return model.packing || checkpoint::AdapterConfig::read(it).base_quantized_to;
    };
    if (std::ranges::none_of(adapters, is_on_quantized)) return options;
    throw InputError("model.quantize is set, but model.path is an adapter on a quantized base. ",
                     "Rounding their sum would give back that base, and lose what the adapter has ",
                     "learned. Remove the key, and the adapted weights are held expanded");
  }
  checkpoint::TensorMap::of_base(nn::Decoder(model, options).layout())
      .for_each_packed([&](const plan::NamedTensor& tensor, formats::Packing packing) {
        if (state.packing_of(tensor.name) != packing)
          options.quantization->left_out.insert(tensor.name);
      });
  return options;
}

std::string describe_merge(const std::string& base, std::optional<formats::Packing> packing) {
  return str(
      "Merging the adapters into ", base,
      packing ? str(" as it was trained: in ", name_of(*packing), ", and expanded again") : "");
}

bool ModelSource::is_plain_folder() const {
  // PEFT grows a base to its adapter's tokenizer, and knows of no other change.
  return weights && adapters.empty() && !checkpoint::find_checkpoint(*weights) &&
         changes_between(with_vocabulary(stored_config, vocabulary_in(config)), config).empty();
}

void require_base_of(const fs::path& folder, const checkpoint::InitialState& base,
                     const std::function<std::string()>& digest) {
  const std::optional<checkpoint::AdapterConfig> adapter = checkpoint::AdapterConfig::find(folder);
  if (!adapter || !adapter->base_identity) return;
  const checkpoint::AdapterConfig::BaseIdentity& known = *adapter->base_identity;
  if (known.checksum == base.checksum() &&
      (!digest || known.digest.empty() || known.digest == digest())) {
    return;
  }
  throw InputError(str(folder), " holds adapters for another base model: the weights that ",
                   to_text(adapter->base), " had when they were trained. Give those as ",
                   "model.path, or to `sluice export` as --base");
}

}  // namespace sluice::runtime
