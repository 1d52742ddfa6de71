#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "sluice/core/file.h"

namespace sluice::data {

enum class HubFiles : uint8_t {
  kDescription,  // config and tokenizer
  kAll,          // the safetensors weights too
};

// `name` itself if that path exists; else the hub model's folder in the Hugging Face cache, after
// fetching what is missing. `key` is the setting that gave the name, for messages.
std::filesystem::path locate_model(const std::string& name, HubFiles files, const std::string& key);

// The tokenizer files and chat templates of `tokenizer` (as in CorpusContext), for an exported
// model's folder. For "bytes", those of a tokenizer that transformers loads.
FolderContent read_tokenizer(const std::string& tokenizer);

}  // namespace sluice::data
