#include "src/runtime/model_source.h"

#include <strings.h>

#include <algorithm>
#include <utility>

#include "sluice/core/error.h"
#include "src/checkpoint/directory.h"
#include "src/checkpoint/model_reader.h"
#include "src/data/chat_template.h"
#include "src/data/tokenizer_files.h"
#include "src/formats/weight_files.h"
#include "src/models/transformers_model.h"
#include "src/nn/decoder.h"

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
    if (strcasecmp(path.extension().c_str(), ".json") == 0) return {.config_json = path};
    throw InputError(key, " is the file ", path, "; expected a model's folder, or a bare ",
                     "config.json for random weights");
  }
  if (!fs::exists(path / "config.json")) {
    throw InputError(key, " is ", path, ", which has no config.json; expected a folder that ",
                     "transformers or PEFT saved, or a checkpoint");
  }
  return {.config_json = path / "config.json", .weights = path, .tokenizer = path.string()};
}

std::optional<formats::Packing> quantized_for(const fs::path& adapter) {
  return checkpoint::AdapterConfig::find(adapter).value().base_quantized_to;
}

const char* torch_name(DType dtype) {
  if (dtype == DType::kFp32) return "float32";
  return dtype == DType::kBf16 ? "bfloat16" : "float16";
}

}  // namespace

// The names in a checkpoint are those of the implementation that wrote it.
models::Implementation usual_implementation(const fs::path& config_json) {
  const formats::ModelConfig config(read_json_object(config_json), str(config_json));
  const bool is_built_in =
      std::ranges::count(models::list_model_types(), config.need("model_type", codec::text())) > 0;
  return is_built_in && !fs::exists(config_json.parent_path() / models::kBuffersFile)
             ? models::Implementation::kNative
             : kTransformers;
}

ModelSource ModelSource::locate(const std::string& name,
                                const std::optional<std::string>& tokenizer, data::HubFiles files,
                                std::optional<models::Implementation> asked,
                                std::optional<std::string> base) {
  std::vector<Mention> chain{{name, "model.path"}};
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
  const bool is_of_hooks = fs::exists(outermost / models::kBuffersFile);
  source.implementation =
      asked.value_or(is_of_hooks ? kTransformers : usual_implementation(source.config_json));
  for (const fs::path& adapter : adapters) {
    if (!data::tokenizer_files(adapter).empty()) source.tokenizer = adapter;
  }
  if (files == data::HubFiles::kAll) {
    // A refusal should not come after a long download.
    source.described();
    for (const Mention& mention : chain) mention.locate(files);
  }
  if (tokenizer == data::kByteTokenizer) {
    source.tokenizer = tokenizer;
  } else if (tokenizer) {
    source.tokenizer =
        data::locate_model(*tokenizer, data::HubFiles::kDescription, "model.tokenizer");
  }
  return source;
}

// A path may hold any byte but this one.
std::string ModelSource::serialize() const {
  std::vector<std::string> parts{str(name_of(implementation)), name, config_json,
                                 weights.value_or(""), tokenizer.value_or("")};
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
  const bool is_native = next() != name_of(kTransformers);
  ModelSource source{next().value_or(""), next().value_or(""), next(), next()};
  if (!is_native) source.implementation = kTransformers;
  while (const std::optional<std::string> adapter = next()) source.adapters.emplace_back(*adapter);
  return source;
}

checkpoint::InitialState ModelSource::open(const plan::ModelLayout& model,
                                           const models::Architecture& architecture, int64_t seed,
                                           int share, int shares) const {
  const checkpoint::FileLayout& file_layout = architecture.file_layout;
  const checkpoint::TensorMap tensors = checkpoint::TensorMap::of_base(model);
  const auto verified = [&](const fs::path& folder) {
    auto checkpoint = std::make_shared<const checkpoint::Checkpoint>(folder);
    checkpoint->verify(share, shares);
    return checkpoint;
  };
  const auto innermost = [&] {
    if (weights && checkpoint::find_checkpoint(*weights)) {
      return checkpoint::InitialState::from_checkpoint(tensors, verified(*weights));
    }
    const auto base_identity = adapters.empty()
                                   ? std::nullopt
                                   : checkpoint::AdapterConfig::find(adapters[0])->base_identity;
    if (base_identity) seed = base_identity->seed;
    if (architecture.transformers) {
      return checkpoint::InitialState::from_reader(
          tensors,
          models::piecewise([source = architecture.transformers, seed](const std::string& tensor) {
            return source->read(tensor, seed);
          }));
    }
    return weights ? checkpoint::InitialState::from_folder(tensors, *weights, file_layout)
                   : checkpoint::InitialState::random(tensors, RandomKey(seed).with("weights"));
  };

  checkpoint::InitialState state = innermost();
  for (const fs::path& folder : adapters) {
    const auto checkpoint = checkpoint::find_checkpoint(folder) ? verified(folder) : nullptr;
    if (share == 0)
      require_base_of(folder, state, [&] { return checkpoint::Checksum::to_hex(state.digest()); });
    // Adapters have learned to go with the base as it was rounded.
    if (const auto packing = quantized_for(folder)) {
      const nn::Decoder packed(
          architecture,
          {.sequence_length = 1, .state = std::nullopt, .quantization = {{*packing}}});
      state = state.laid_out_as(checkpoint::TensorMap::of_base(packed.layout()))
                  .quantized()
                  .laid_out_as(tensors);
    }
    state = state.merged_with(checkpoint
                                  ? checkpoint::Adapter::from_checkpoint(tensors, checkpoint)
                                  : checkpoint::Adapter::from_folder(tensors, folder, file_layout));
  }
  return state;
}

models::Architecture ModelSource::described() const {
  return implementation == kTransformers
             ? models::transformers_architecture(config_json, std::nullopt)
             : models::read_architecture(config_json);
}

models::Architecture ModelSource::architecture() const {
  if (implementation == kTransformers)
    return models::transformers_architecture(config_json, weights);
  const formats::ModelConfig config(read_json_object(config_json), str(config_json));
  models::Architecture model = models::architecture_of(config);
  // transformers' configs of such models tie by default, and write that down even beside a head of
  // its own, which they then go on using. So the weights decide, unless the config says not to tie.
  if (model.file_layout.renamed.empty() || !config.flag("tie_word_embeddings", true) || !weights ||
      !formats::has_model_weights(*weights)) {
    return model;
  }
  const bool has_own_head = checkpoint::has_own_head(
      *weights, model.prefix + model.embedding.name + ".weight", model.file_layout);
  return models::architecture_of(config.with({{"tie_word_embeddings", !has_own_head}}));
}

nn::DecoderOptions ModelSource::packed_as_stored(const models::Architecture& model,
                                                 nn::DecoderOptions options,
                                                 const checkpoint::InitialState& state) const {
  if (!options.quantization || is_random()) return options;
  if (options.quantization->is_demanded) {
    const auto is_on_quantized = [&](const fs::path& it) {
      return model.packing || quantized_for(it);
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
  return weights && adapters.empty() && !checkpoint::find_checkpoint(*weights);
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

ModelOrigin ModelOrigin::read(const fs::path& config_json,
                              const std::optional<std::string>& tokenizer,
                              const std::vector<fs::path>& adapters) {
  ModelOrigin origin;
  origin.config = read_json_object(config_json);
  std::vector<fs::path> folders = adapters;
  if (config_json.filename() == "config.json")
    folders.insert(folders.begin(), config_json.parent_path());
  for (const fs::path& folder : folders) {
    for (const char* file : data::kModelSettingsFiles) {
      if (fs::exists(folder / file)) origin.settings[file] = read_file(folder / file, kMiB);
    }
  }
  if (tokenizer) origin.tokenizer = data::read_tokenizer(*tokenizer);
  return origin;
}

FolderContent ModelOrigin::files(const models::Architecture& architecture, int64_t trained_length,
                                 std::optional<DType> dtype) const {
  const auto longer_rows =
      trained_length > architecture.max_positions ? std::optional(trained_length) : std::nullopt;
  FolderContent all = tokenizer;
  all.insert(settings.begin(), settings.end());
  if (longer_rows && all.contains(data::kTokenizerConfig)) {
    Json saved = parse_json(all[data::kTokenizerConfig], data::kTokenizerConfig);
    if (saved.contains("model_max_length") && saved["model_max_length"] < *longer_rows) {
      saved["model_max_length"] = *longer_rows;
      all[data::kTokenizerConfig] = to_text(saved, 2) + "\n";
    }
  }
  if (dtype) {
    Json saved = architecture.config_for_export(config, longer_rows);
    saved.erase("auto_map");  // it names the base's own code, which is not exported
    saved["torch_dtype"] = saved["dtype"] = torch_name(*dtype);  // of transformers 4, and of 5
    all["config.json"] = to_text(saved, 2) + "\n";
  }
  return all;
}

std::vector<int64_t> ModelOrigin::end_tokens() const {
  std::vector<int64_t> ids;
  // A bare number is a list of one to iterate over, and null an empty one.
  for (const Json& id :
       data::generation_config_of(config, settings).value("eos_token_id", Json())) {
    if (id.is_number_integer()) ids.push_back(id);
  }
  return ids;
}

}  // namespace sluice::runtime
