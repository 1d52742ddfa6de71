// Which chat template a run uses, and how its saved model comes to use the same.
#pragma once

#include <optional>
#include <string>

#include "sluice/core/file.h"
#include "sluice/core/json.h"
#include "src/data/config.h"
#include "src/data/encode/stats.h"

namespace sluice::data {

// `tokenizer` is as in CorpusContext.
bool has_own_template(const std::optional<std::string>& tokenizer);

// Whether the template in use asks for today's date, so that data.template_date bears on it.
bool prints_date(const DataConfig& config, const std::optional<std::string>& tokenizer);

// The Jinja that takes the place of the tokenizer's own template: that of data.chat_template, or
// the plain one if neither gives any. One that asks for the date comes with the date fixed in it,
// and so the tokenizer's own is replaced too.
std::optional<std::string> chosen_chat_template(const DataConfig& config,
                                                const std::optional<std::string>& tokenizer);

// What transformers generates with, given a model's config.json and its generation files.
Json generation_config_of(const Json& model, const FolderContent& generation_files);

// Amends the files that are saved with a model, whose config.json is `model`, so that it is served
// as it was trained. `tokenizer_files` gets the template, with its arguments and its date, in every
// place where a program looks for one. Both get the token that ends a turn.
void save_chat_settings(const DataConfig& config, const EncodeStats& stats,
                        const std::optional<std::string>& tokenizer, const Json& model,
                        FolderContent& tokenizer_files, FolderContent& generation_files);

}  // namespace sluice::data
