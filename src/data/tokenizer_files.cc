#include "src/data/tokenizer_files.h"

#include "sluice/core/error.h"
#include "src/data/sources/files.h"

namespace sluice::data {

namespace fs = std::filesystem;

std::map<std::string, fs::path> tokenizer_files(const fs::path& tokenizer) {
  std::error_code ignored;
  if (!fs::exists(tokenizer, ignored)) {
    throw InputError("the tokenizer ", tokenizer, " does not exist.", suggest_path(tokenizer));
  }
  const bool is_folder = fs::is_directory(tokenizer);
  if (!is_folder && tokenizer.filename() != kTokenizerJson) return {{kTokenizerJson, tokenizer}};

  const fs::path folder = is_folder ? tokenizer : tokenizer.parent_path();
  std::map<std::string, fs::path> files;
  for (const char* name : kTokenizerFiles) {
    if (fs::is_regular_file(folder / name, ignored)) files[name] = folder / name;
  }
  for (const auto& entry : fs::directory_iterator(folder / kChatTemplateFolder, ignored)) {
    if (entry.path().extension() != ".jinja") continue;
    files[kChatTemplateFolder / entry.path().filename()] = entry.path();
  }
  return files;
}

// Some tokenizers leave it to the model's config to name their class and their end token. The
// processor decides an image's tokens.
std::map<std::string, fs::path> tokenizer_inputs(const fs::path& tokenizer_json) {
  std::map<std::string, fs::path> files = tokenizer_files(tokenizer_json);
  for (const char* name : {"config.json", "preprocessor_config.json", "processor_config.json",
                           "video_preprocessor_config.json"}) {
    const fs::path config = tokenizer_json.parent_path() / name;
    if (fs::is_regular_file(config)) files[name] = config;
  }
  return files;
}

std::optional<fs::path> find_tokenizer_json(const std::optional<std::string>& tokenizer) {
  if (!tokenizer || tokenizer == kByteTokenizer) return std::nullopt;
  const auto files = tokenizer_files(*tokenizer);
  if (!files.contains(kTokenizerJson)) return std::nullopt;
  return files.at(kTokenizerJson);
}

}  // namespace sluice::data
