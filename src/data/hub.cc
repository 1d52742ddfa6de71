#include "src/data/hub.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/json.h"
#include "sluice/core/numeric.h"
#include "src/data/python.h"
#include "src/data/sources/files.h"
#include "src/data/tokenizer_files.h"

namespace sluice::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxTokenizerFileBytes = 256 * kMiB;

// "owner/model", or just "model".
bool could_be_hub_name(const std::string& name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' ||
           letter == '/';
  };
  return !name.empty() && std::ranges::all_of(name, is_allowed) &&
         std::ranges::count(name, '/') <= 1 && name.front() != '/' && name.front() != '.' &&
         name.back() != '/' && !name.ends_with(".json") && !name.ends_with(".safetensors");
}

// A byte-level BPE with no merges. Such a tokenizer spells each byte as a character, by GPT-2's
// rule: a printable one as itself, and the others as the characters from U+0100 on.
Json byte_tokenizer() {
  Json vocabulary = Json::object();
  unsigned next_stand_in = 0x100;
  for (unsigned byte = 0; byte < kByteVocabulary; ++byte) {
    const bool is_printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const unsigned code = is_printable ? byte : next_stand_in++;
    const std::string utf8 = code < 0x80 ? std::string{static_cast<char>(code)}
                                         : std::string{static_cast<char>(0xC0U | (code >> 6U)),
                                                       static_cast<char>(0x80U | (code & 0x3FU))};
    vocabulary[utf8] = byte;
  }
  const Json byte_level{{"type", "ByteLevel"},
                        {"add_prefix_space", false},
                        {"trim_offsets", false},
                        {"use_regex", false}};
  return {{"version", "1.0"},
          {"added_tokens", Json::array()},
          {"pre_tokenizer", byte_level},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
}

}  // namespace

fs::path locate_model(const std::string& name, HubFiles files, const std::string& key) {
  if (std::error_code ignored; fs::exists(name, ignored)) return name;
  const std::string no_path = str(key, " is ", fs::path(name), ", which is not a path that exists");
  if (!could_be_hub_name(name)) throw InputError(no_path, ".", suggest_path(name));

  std::vector<std::string> arguments{name,
                                     "config.json",
                                     "adapter_config.json",
                                     "base_quantization.json",
                                     "base_config.json",
                                     str(kChatTemplateFolder, "/*.jinja")};
  arguments.insert(arguments.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
  arguments.insert(arguments.end(), kModelSettingsFiles.begin(), kModelSettingsFiles.end());
  try {
    return PythonCommand(files == HubFiles::kAll ? "fetch-model" : "fetch", arguments).receive();
  } catch (const InputError& problem) {
    throw InputError(no_path, ".", suggest_path(name), " As a hub name: ", problem.what());
  }
}

FolderContent read_tokenizer(const std::string& tokenizer) {
  FolderContent files;
  if (tokenizer == kByteTokenizer) {
    files[kTokenizerJson] = to_text(byte_tokenizer(), 2) + "\n";
  } else {
    for (const auto& [name, path] : tokenizer_files(tokenizer)) {
      files[name] = read_file(path, kMaxTokenizerFileBytes);
    }
    if (fs::is_directory(tokenizer)) return files;
  }
  // Without this, transformers would take the class, and its special tokens, from the model's type.
  const Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
                    {"clean_up_tokenization_spaces", false}};
  files.try_emplace(kTokenizerConfig, to_text(config, 2) + "\n");
  return files;
}

}  // namespace sluice::data
