// Which files make up a tokenizer. One list serves downloading, caching and export.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace sluice::data {

// The tokenizer whose ids are the text's bytes.
inline constexpr const char* kByteTokenizer = "bytes";
inline constexpr int kByteVocabulary = 256;

inline constexpr const char* kTokenizerJson = "tokenizer.json";
inline constexpr const char* kTokenizerConfig = "tokenizer_config.json";
inline constexpr const char* kChatTemplateFile = "chat_template.jinja";
inline constexpr const char* kChatTemplateFolder = "additional_chat_templates";
inline constexpr const char* kProcessorTemplate = "chat_template.json";
inline constexpr std::array kTokenizerFiles{
    kTokenizerJson, kTokenizerConfig,  "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt",   "tokenizer.model", kChatTemplateFile,         kProcessorTemplate};

// A model's own small files that go with it into an export: how it generates and sees images.
inline constexpr std::array kModelSettingsFiles{"generation_config.json",
                                                "preprocessor_config.json", "processor_config.json",
                                                "video_preprocessor_config.json"};

// The files that `tokenizer` has, by their names in a model's folder. It is such a folder, or a
// tokenizer.json, which stands for its folder, or such a file under another name, which is alone.
std::map<std::string, std::filesystem::path> tokenizer_files(
    const std::filesystem::path& tokenizer);

// Those, and the model's files that bear on its tokens too.
std::map<std::string, std::filesystem::path> tokenizer_inputs(
    const std::filesystem::path& tokenizer_json);

// Its tokenizer.json, if `tokenizer` (as in CorpusContext) has one.
std::optional<std::filesystem::path> find_tokenizer_json(
    const std::optional<std::string>& tokenizer);

}  // namespace sluice::data
