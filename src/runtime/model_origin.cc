#include "src/runtime/model_origin.h"

#include <filesystem>

#include "src/data/chat_template.h"
#include "src/data/tokenizer_files.h"

namespace sluice::runtime {
namespace {

const char* torch_name(DType dtype) {
  if (dtype == DType::kFp32) return "float32";
  return dtype == DType::kBf16 ? "bfloat16" : "float16";
}

}  // namespace

ModelOrigin ModelOrigin::of(const ModelSource& source) {
  ModelOrigin origin;
  origin.config = source.config;
  std::vector<std::filesystem::path> folders = source.with_start_merged().adapters;
  if (source.config_json.filename() == "config.json")
    folders.insert(folders.begin(), source.config_json.parent_path());
  for (const std::filesystem::path& folder : folders) {
    for (const char* file : data::kModelSettingsFiles) {
      if (std::filesystem::exists(folder / file))
        origin.settings[file] = read_file(folder / file, kMiB);
    }
  }
  if (source.tokenizer) origin.tokenizer = data::read_tokenizer(*source.tokenizer);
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
