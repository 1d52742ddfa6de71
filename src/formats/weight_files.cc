#include "src/formats/weight_files.h"

#include <iomanip>
#include <set>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"

namespace sluice::formats {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

[[noreturn]] void refuse_folder(const fs::path& folder) {
  std::error_code failure;
  std::set<fs::path> names;
  for (const auto& entry : fs::directory_iterator(folder, failure)) {
    names.insert(entry.path().filename());
  }
  if (failure) throw InputError("cannot read the folder ", folder, ": ", failure.message());

  const std::string missing =
      str("the folder ", folder, " has neither ", kSingleFile, " nor ", kIndexFile);
  for (const fs::path& name : names) {
    if (name.string().starts_with("pytorch_model")) {
      throw InputError(missing, ", only ", name.string(), ". That is a pickle, which can run ",
                       "code when read, so Sluice never opens one. If you trust it, convert it ",
                       "with transformers: AutoModelForCausalLM.from_pretrained(FOLDER)",
                       ".save_pretrained(NEW_FOLDER)");
    }
  }
  for (const fs::path& name : names) {
    if (name.extension() == ".safetensors" || name.extension() == ".gguf") {
      throw InputError(missing, ", though it has ", name.string(),
                       ". Give a whole model, as transformers' save_pretrained writes it");
    }
  }
  throw InputError(missing, ". To start from random weights, give the path of its config.json");
}

std::string shard_name(size_t index, size_t count) {
  if (count == 1) return kSingleFile;
  return str(std::setfill('0'), "model-", std::setw(5), index + 1, "-of-", std::setw(5), count,
             ".safetensors");
}

std::vector<std::vector<TensorSpec>> split_into_files(const std::vector<TensorSpec>& tensors,
                                                      int64_t max_file_bytes) {
  std::vector<std::vector<TensorSpec>> files(1);
  int64_t bytes = 0;
  for (const TensorSpec& tensor : tensors) {
    if (!files.back().empty() && bytes + tensor.bytes() > max_file_bytes) {
      files.emplace_back();
      bytes = 0;
    }
    files.back().push_back(tensor);
    bytes += tensor.bytes();
  }
  return files;
}

}  // namespace

bool has_model_weights(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / kSingleFile, ignored) || fs::exists(folder / kIndexFile, ignored);
}

WeightReader::WeightReader(const fs::path& folder) : folder_(folder) {
  // Where there are both, transformers too takes the single file.
  std::error_code ignored;
  if (fs::exists(folder / kSingleFile, ignored)) {
    files_.emplace_back(folder / kSingleFile);
    for (const auto& [name, tensor] : files_.front().tensors()) file_of_[name] = 0;
  } else if (fs::exists(folder / kIndexFile, ignored)) {
    open_shards(folder / kIndexFile);
  } else {
    refuse_folder(folder);
  }
}

void WeightReader::open_shards(const fs::path& index) {
  const Json weight_map = read_json_object(index).value("weight_map", Json());
  if (!weight_map.is_object()) throw InputError("the index ", index, " has no weight_map object");

  std::map<fs::path, size_t> opened;
  for (const auto& [name, value] : weight_map.items()) {
    const fs::path shard = value.is_string() ? value.get<std::string>() : "";
    if (shard.empty() || shard.has_parent_path()) {
      throw InputError("the index ", index, " places ", name, " in ", to_text(value),
                       "; expected the name of a file beside it");
    }
    const auto [entry, is_new] = opened.try_emplace(shard, files_.size());
    if (is_new) {
      if (std::error_code ignored; !fs::exists(folder_ / shard, ignored)) {
        throw InputError("the shard ", folder_ / shard, " is missing, though ", kIndexFile,
                         " lists it. Download or copy the model again");
      }
      files_.emplace_back(folder_ / shard);
    }
    if (!files_[entry->second].tensors().contains(name)) {
      throw InputError("the index ", index, " places ", name, " in ", shard,
                       ", which has no such tensor. Download or copy the model again");
    }
    file_of_[name] = entry->second;
  }
}

std::vector<std::string> WeightReader::names() const {
  std::vector<std::string> names;
  names.reserve(file_of_.size());
  for (const auto& [name, file] : file_of_) names.push_back(name);
  return names;
}

const StoredTensor* WeightReader::find(const std::string& name) const {
  const auto found = file_of_.find(name);
  return found == file_of_.end() ? nullptr : &files_[found->second].tensors().at(name);
}

void WeightReader::read(const std::string& name, int64_t first, Buffer to) const {
  const auto found = file_of_.find(name);
  if (found == file_of_.end()) throw InputError("the model ", folder_, " has no tensor ", name);
  files_[found->second].read(name, first, to);
}

WeightWriter::WeightWriter(const fs::path& folder, const std::vector<TensorSpec>& tensors,
                           int64_t max_file_bytes) {
  const auto shards = split_into_files(tensors, max_file_bytes);
  Json weight_map = Json::object();
  int64_t total_bytes = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string shard = shard_name(i, shards.size());
    add_file(folder / shard, shards[i]);
    for (const TensorSpec& tensor : shards[i]) {
      weight_map[tensor.name] = shard;
      total_bytes += tensor.bytes();
    }
  }
  if (shards.size() > 1) {
    const Json index{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}};
    replace_file(folder / kIndexFile, to_text(index, 2) + "\n");
  }
}

WeightWriter WeightWriter::for_adapter(const fs::path& folder,
                                       const std::vector<TensorSpec>& tensors) {
  WeightWriter writer;
  writer.add_file(folder / kAdapterWeightsFile, tensors);
  return writer;
}

void WeightWriter::add_file(const fs::path& path, const std::vector<TensorSpec>& tensors) {
  for (const TensorSpec& tensor : tensors) {
    check(file_of_.emplace(tensor.name, files_.size()).second, tensor.name, " is listed twice");
  }
  const std::map<std::string, std::string> metadata{{"format", "pt"}};  // transformers asks for it
  files_.emplace_back(path, tensors, metadata);
}

void WeightWriter::write(const std::string& name, int64_t first, Buffer from) const {
  check(file_of_.contains(name), "the tensor ", name, " was not announced");
  files_[file_of_.at(name)].write(name, first, from);
}

void WeightWriter::sync() const {
  for (const SafetensorsWriter& file : files_) file.sync();
}

}  // namespace sluice::formats
