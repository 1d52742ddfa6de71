#include "src/train/model_source.h"

#include <strings.h>

#include <algorithm>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/log.h"
#include "src/checkpoint/directory.h"
#include "src/data/corpus.h"
#include "src/data/tokenizer_files.h"
#include "src/formats/weight_files.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxAdapters = 64;

// A model's name, and the setting that gave it.
struct Mention {
  std::string name;
  std::string key;

  fs::path locate(HubFiles files) const {
    const fs::path path = locate_model(name, files, key);
    return find_checkpoint(path).value_or(path);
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

int team_size(int64_t degree, int64_t heads, int ranks) {
  std::vector<int> valid;
  for (int size = 1; size <= ranks; ++size) {
    if (ranks % size == 0 && heads % size == 0) valid.push_back(size);
  }
  if (std::ranges::count(valid, degree) > 0) return narrow<int>(degree);
  throw InputError("train.sequence_parallel is ", degree, ", but it must divide both the ", ranks,
                   " rank(s) and the model's ", heads, " heads; expected one of ", join(valid));
}

}  // namespace

ModelSource ModelSource::locate(const ModelSettings& settings, HubFiles files,
                                std::optional<std::string> base) {
  std::vector<Mention> chain{{settings.path.value_or(""), "model.path"}};
  const fs::path outermost = chain[0].locate(HubFiles::kDescription);
  fs::path path = outermost;
  std::vector<fs::path> adapters;
  while (const std::optional<AdapterConfig> adapter = AdapterConfig::find(path)) {
    adapters.insert(adapters.begin(), path);
    if (has_model_weights(path)) break;  // it lies beside its base
    if (adapters.size() > kMaxAdapters) {
      throw InputError(str(outermost), " rests on more than ", kMaxAdapters, " adapters. Check ",
                       "that base_model_name_or_path in ", path, " does not lead in a circle");
    }
    chain.push_back(base ? Mention{*std::exchange(base, std::nullopt), "--base"}
                         : Mention{adapter->base, str("the base of the adapter ", path)});
    path = chain.back().locate(HubFiles::kDescription);
  }

  ModelSource source = source_at(path, chain.back().key);
  source.name = fs::exists(chain[0].name) ? fs::canonical(outermost).string() : chain[0].name;
  source.adapters = adapters;
  for (const fs::path& adapter : adapters) {
    if (!tokenizer_files(adapter).empty()) source.tokenizer = adapter;
  }
  if (files == HubFiles::kAll) {
    read_architecture(source.config_json);  // a refusal should not come after a long download
    for (const Mention& mention : chain) mention.locate(files);
  }
  if (settings.tokenizer == kByteTokenizer) {
    source.tokenizer = settings.tokenizer;
  } else if (settings.tokenizer) {
    source.tokenizer = locate_model(*settings.tokenizer, HubFiles::kDescription, "model.tokenizer");
  }
  return source;
}

// A path may hold any byte but this one.
std::string ModelSource::serialize() const {
  std::vector<std::string> parts{name, config_json, weights.value_or(""), tokenizer.value_or("")};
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
  ModelSource source{next().value_or(""), next().value_or(""), next(), next()};
  while (const std::optional<std::string> adapter = next()) source.adapters.emplace_back(*adapter);
  return source;
}

InitialState ModelSource::open(const ModelLayout& model, int64_t seed, int share,
                               int shares) const {
  const TensorMap tensors = TensorMap::of_base(model);
  const auto verified = [&](const fs::path& folder) {
    auto checkpoint = std::make_shared<const Checkpoint>(folder);
    checkpoint->verify(share, shares);
    return checkpoint;
  };
  const auto innermost = [&] {
    if (weights && find_checkpoint(*weights)) {
      return InitialState::from_checkpoint(tensors, verified(*weights));
    }
    if (weights) return InitialState::from_folder(tensors, *weights);
    const auto base_identity =
        adapters.empty() ? std::nullopt : AdapterConfig::find(adapters[0])->base_identity;
    return InitialState::random(
        tensors, RandomKey(base_identity ? base_identity->seed : seed).with("weights"));
  };

  InitialState state = innermost();
  for (const fs::path& folder : adapters) {
    const auto checkpoint = find_checkpoint(folder) ? verified(folder) : nullptr;
    if (share == 0)
      require_base_of(folder, state, [&] { return Checksum::to_hex(state.digest()); });
    state = state.merged_with(checkpoint ? Adapter::from_checkpoint(tensors, checkpoint)
                                         : Adapter::from_folder(tensors, folder));
  }
  return state;
}

bool ModelSource::is_plain_folder() const {
  return weights && adapters.empty() && !find_checkpoint(*weights);
}

void require_base_of(const fs::path& folder, const InitialState& base,
                     const std::function<std::string()>& digest) {
  const std::optional<AdapterConfig> adapter = AdapterConfig::find(folder);
  if (!adapter || !adapter->base_identity) return;
  const AdapterConfig::BaseIdentity& known = *adapter->base_identity;
  if (known.checksum == base.checksum() &&
      (!digest || known.digest.empty() || known.digest == digest())) {
    return;
  }
  throw InputError(str(folder), " holds adapters for another base model: the weights that ",
                   to_text(adapter->base), " had when they were trained. Give those as ",
                   "model.path, or to `sluice export` as --base");
}

ExportKind export_kind(const ModelSource& source, const Config& config) {
  if (!config.lora.enabled) return ExportKind::kModel;
  const bool merged = config.exported.merge_lora || !source.is_plain_folder();
  return merged ? ExportKind::kMerged : ExportKind::kAdapters;
}

Architecture architecture_of(const ModelSource& source, const Config& config) {
  Architecture architecture = read_architecture(source.config_json);
  if (config.objective.type != ObjectiveType::kLm) architecture.set_dropout(0);
  if (config.model.dropout) architecture.set_dropout(static_cast<float>(*config.model.dropout));
  return architecture;
}

int64_t sequence_length_of(const Architecture& architecture, const Config& config) {
  const int64_t limit = architecture.max_positions;
  const bool generates = config.objective.type == ObjectiveType::kGrpo;
  const int64_t answer = generates ? config.objective.sampling.max_new_tokens : 0;
  const int64_t length =
      config.data.sequence_length.value_or(automatic_sequence_length(answer + 1, limit));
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

ModelOptions options_of(const Architecture& architecture, const Config& config, DeviceKind device,
                        int ranks) {
  const std::optional<Precision> precision = config.train.precision;
  return {.device = device,
          .precision = config.optimizer.precision_for(
              precision ? std::optional(dtype_of(*precision)) : std::nullopt, device),
          .sequence_length = sequence_length_of(architecture, config),
          .deterministic = config.train.deterministic,
          .lora = config.lora,
          .sequences_per_row = config.objective.type == ObjectiveType::kDpo ? 2 : 1,
          .sequence_parallel = team_size(config.train.sequence_parallel, architecture.heads, ranks),
          .reference = config.objective.reference_copy(config.lora.enabled),
          .state = config.optimizer.state,
          .fp8 = precision == Precision::kFp8};
}

}  // namespace sluice
