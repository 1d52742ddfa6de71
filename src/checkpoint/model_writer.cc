#include "src/checkpoint/model_writer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/checkpoint/finite.h"
#include "src/data/hub.h"
#include "src/data/tokenizer_files.h"
#include "src/model/rope.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

const char* torch_name(DType dtype) {
  if (dtype == DType::kFp32) return "float32";
  return dtype == DType::kBf16 ? "bfloat16" : "float16";
}

// transformers also loads adapters by itself, but finds trained tokens only under the name that
// PEFT gives them in memory, and would leave them untrained. So they are saved under that name too.
std::vector<std::string> aliases_of(const std::string& name, const AdapterConfig& adapter) {
  if (!name.ends_with(kAdapterTokenRows)) return {};
  std::vector<std::string> names{str(name, kAdapterAliasEnding)};
  if (!adapter.tokens.contains("lm_head")) {  // it is tied
    names.push_back(str(kAdapterPrefix, "lm_head", kAdapterTokenRows, kAdapterAliasEnding));
  }
  return names;
}

std::vector<TensorSpec> with_aliases(const std::vector<TensorSpec>& tensors,
                                     const AdapterConfig& adapter) {
  std::vector<TensorSpec> all = tensors;
  for (const auto& [name, dtype, shape] : tensors) {
    for (const std::string& alias : aliases_of(name, adapter)) all.push_back({alias, dtype, shape});
  }
  return all;
}

}  // namespace

ModelOrigin ModelOrigin::read(const fs::path& config_json,
                              const std::optional<std::string>& tokenizer,
                              const std::vector<fs::path>& adapters) {
  ModelOrigin origin;
  origin.config = read_json_object(config_json);
  std::vector<fs::path> folders = adapters;
  if (config_json.filename() == "config.json")
    folders.insert(folders.begin(), config_json.parent_path());
  for (const fs::path& folder : folders) {
    const fs::path file = folder / "generation_config.json";
    if (fs::exists(file)) origin.generation[file.filename()] = read_file(file, kMiB);
  }
  if (tokenizer) origin.tokenizer = read_tokenizer(*tokenizer);
  return origin;
}

void ModelOrigin::copy_to(const fs::path& folder, DType dtype) const {
  Json saved = with_portable_rope(config, longer_rows);
  saved["torch_dtype"] = saved["dtype"] = torch_name(dtype);  // of transformers 4, and of 5
  replace_file(folder / "config.json", to_text(saved, 2) + "\n");
  copy_tokenizer_to(folder);
}

void ModelOrigin::copy_tokenizer_to(const fs::path& folder) const {
  FolderContent files = tokenizer;
  if (longer_rows && files.contains(kTokenizerConfig)) {
    Json settings = parse_json(files[kTokenizerConfig], kTokenizerConfig);
    if (settings.contains("model_max_length") && settings["model_max_length"] < *longer_rows) {
      settings["model_max_length"] = *longer_rows;
      files[kTokenizerConfig] = to_text(settings, 2) + "\n";
    }
  }
  write_files(folder, files);
  write_files(folder, generation);
}

ModelWriter::ModelWriter(std::vector<TensorSpec> tensors, const fs::path& folder,
                         StagedFolder::IfOccupied if_occupied, std::optional<AdapterConfig> adapter)
    : tensors_(std::move(tensors)),
      adapter_(std::move(adapter)),
      folder_(folder, if_occupied),
      files_(adapter_ ? WeightWriter::for_adapter(folder_.path(), with_aliases(tensors_, *adapter_))
                      : WeightWriter(folder_.path(), tensors_)) {}

void ModelWriter::write(const std::string& name, int64_t first, Buffer from) const {
  const DType dtype = tensors_.at(0).dtype;
  if (const std::optional<int64_t> at = first_non_finite(from, dtype)) {
    const float value = from.as<float>()[*at];
    if (!std::isfinite(value)) throw InputError(name, " is not finite, so nothing is exported");
    throw InputError(name, " holds ", value, ", which is too large for ", name_of(dtype),
                     ". Export it as fp32", dtype == DType::kFp16 ? " or bf16" : "");
  }
  files_.write(name, first, from);
  if (!adapter_) return;
  for (const std::string& alias : aliases_of(name, *adapter_)) files_.write(alias, first, from);
}

void ModelWriter::write_all(const TensorReader& read, const Progress& progress) const {
  std::vector<float> memory(kMiB);
  for (const TensorSpec& tensor : tensors_) {
    const int64_t elements = tensor.bytes() / size_of(tensor.dtype);
    for (int64_t first = 0; first < elements; first += std::ssize(memory)) {
      if (progress) progress();
      const Buffer piece{memory.data(), std::min(std::ssize(memory), elements - first),
                         DType::kFp32};
      read(tensor.name, first, piece);
      write(tensor.name, first, piece);
    }
    if (elements >= std::ssize(memory)) sync();  // so that no one wait is long
  }
}

void ModelWriter::publish(const ModelOrigin& origin) const {
  sync();
  if (adapter_) {
    // With a config.json, transformers would look here for the base's weights.
    adapter_->for_peft().write_to(folder_.path());
    origin.copy_tokenizer_to(folder_.path());
  } else {
    origin.copy_to(folder_.path(), tensors_.at(0).dtype);
  }
  folder_.publish();
}

}  // namespace sluice
