#include "src/data/encoder.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "sluice/core/log.h"
#include "sluice/core/numeric.h"
#include "src/data/chat_template.h"
#include "src/data/progress.h"
#include "src/data/python.h"
#include "src/data/source_copy.h"
#include "src/data/tokenizer_files.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Raise it when the same files would give other tokens, here or in python/sluice, so that what
// earlier versions cached is not used.
constexpr int kRevision = 4;

constexpr int64_t kAnnouncedBytes = 8 * kMiB;  // less is done too soon to need a word

Json request_for(const DataConfig& config, const std::optional<std::string>& chat_template,
                 int64_t vocabulary, RecordUse use) {
  Json request{{"format", config.format ? Json(name_of(*config.format)) : Json()},
               {"columns", config.columns},
               {"encoder", encoder_settings(config, chat_template, vocabulary)}};
  if (use != RecordUse::kSequences) request["encoder"]["use"] = name_of(use);
  return request;
}

}  // namespace

void require_tokenizer(const std::optional<std::string>& tokenizer, int64_t vocabulary,
                       const std::string& what) {
  if (tokenizer == kByteTokenizer) {
    if (vocabulary >= kByteVocabulary) return;
    throw InputError("model.tokenizer is bytes, which needs a vocabulary of ", kByteVocabulary,
                     ", and the model's has ", vocabulary, ". Raise vocab_size in its config");
  }
  if (tokenizer) {
    const auto files = tokenizer_files(*tokenizer);
    if (files.contains(kTokenizerJson)) return;
    if (files.contains("tokenizer.model") || files.contains("vocab.json")) {
      throw InputError("the tokenizer in ", fs::path(*tokenizer), " has no tokenizer.json, which ",
                       "is the only kind that Sluice runs. Convert it with transformers: ",
                       "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)");
    }
  }
  throw InputError(what, " needs a tokenizer, and ",
                   tokenizer ? str(fs::path(*tokenizer)) : "the model", " has none. Set ",
                   "model.tokenizer to a folder with a tokenizer.json, or to bytes");
}

Json encoder_settings(const DataConfig& config, const std::optional<std::string>& chat_template,
                      int64_t vocabulary) {
  return {{"vocabulary", vocabulary},
          {"chat_template", chat_template ? Json(*chat_template) : Json()},
          {"template_args", Json::parse(config.template_args)},
          {"leave_out", config.leave_out},
          {"train_on", name_of(config.train_on)}};
}

Encoder::Encoder(std::vector<SourceFile> sources, const DataConfig& config,
                 const std::optional<std::string>& tokenizer, int64_t vocabulary, RecordUse use)
    : sources_(std::move(sources)),
      vocabulary_(vocabulary),
      use_(use),
      is_bytes_(tokenizer == kByteTokenizer),
      skips_bad_records_(config.skip_bad_records) {
  bool uses_python = false;
  bool may_have_records = false;
  for (const SourceFile& source : sources_) {
    if (use != RecordUse::kSequences && (source.format.is_plain_text() || !needs_python(source))) {
      throw InputError(str(source.path),
                       " holds plain text or token ids, but objective.type needs ", name_of(use),
                       ". Give it records in JSON, CSV or Parquet");
    }
    if (!uses_python && source.format.is_plain_text()) {
      require_tokenizer(tokenizer, vocabulary, str("the text in ", source.path));
    }
    uses_python |= needs_python(source);
    may_have_records |= needs_python(source) && !source.format.is_plain_text();
  }
  if (uses_python) tokenizer_json_ = find_tokenizer_json(tokenizer);
  // Plain text is not tokenized again for settings that have no bearing on it.
  DataConfig for_text;
  for_text.format = DataFormat::kText;
  request_ = to_text(may_have_records ? request_for(config, chosen_chat_template(config, tokenizer),
                                                    vocabulary, use)
                                      : request_for(for_text, std::nullopt, vocabulary, use));
}

int64_t Encoder::id_limit() const {
  return use_ == RecordUse::kPrompts ? std::max<int64_t>(vocabulary_, kByteVocabulary)
                                     : vocabulary_;
}

bool Encoder::needs_python(const SourceFile& source) const {
  if (source.format.is_plain_text()) return !is_bytes_;
  return source.format.layout != FileLayout::kTokenLines &&
         source.format.layout != FileLayout::kNumpy;
}

std::vector<fs::path> Encoder::inputs() const {
  std::vector<fs::path> paths;
  paths.reserve(sources_.size());
  for (const SourceFile& source : sources_) paths.push_back(source.path);
  if (tokenizer_json_) {
    for (const auto& [name, path] : tokenizer_files(*tokenizer_json_)) paths.push_back(path);
    // Some tokenizers leave it to the model's config to name their class and their end token.
    const fs::path config = tokenizer_json_->parent_path() / "config.json";
    if (fs::is_regular_file(config)) paths.push_back(config);
  }
  return paths;
}

std::string Encoder::settings() const {
  std::string text = str("revision ", kRevision, is_bytes_ ? ", bytes, " : ", ", request_);
  if (skips_bad_records_) text += ", without bad records";
  for (const SourceFile& source : sources_) text += str(", ", name_of(source.format.layout));
  return text;
}

std::vector<std::string> Encoder::python_arguments(const SourcePlace& from) const {
  Json request = Json::parse(request_);
  request["skip_bad_records"] = skips_bad_records_;
  request["skipped"] = from.pieces;
  request["notes"] = from.stats.empty() ? Json::object() : Json::parse(from.stats);
  std::vector<std::string> arguments{
      to_text(request), is_bytes_ ? kByteTokenizer : tokenizer_json_.value_or("").string()};
  for (int32_t file = from.file; file < std::ssize(sources_); ++file) {
    const SourceFile& source = sources_[file];
    if (!needs_python(source)) continue;
    arguments.insert(arguments.end(), {str(file), str(name_of(source.format.layout)),
                                       str(source.format.compression), source.path});
  }
  return arguments;
}

void Encoder::write(PartialTokenFile& partial) const {
  std::vector<int64_t> starts{0};  // of each file among all their bytes, and then their end
  for (const SourceFile& source : sources_) {
    starts.push_back(starts.back() + narrow<int64_t>(fs::file_size(source.path)));
  }
  if (partial.place().file > 0 || partial.place().pieces > 0) {
    log::info("Going on with the data that an earlier job began to prepare");
  } else if (starts.back() >= kAnnouncedBytes) {
    log::info("Preparing ", format_bytes(starts.back()), " of data, once");
  }

  ProgressLine progress(starts.back());
  std::optional<PythonCommand> python;
  for (int32_t file = partial.place().file; file < std::ssize(sources_); ++file) {
    const SourceFile& source = sources_[file];
    const SourceCopy copy{source, vocabulary_, skips_bad_records_, partial,
                          [&](int64_t bytes_read) { progress.report(starts[file] + bytes_read); }};
    if (needs_python(source)) {
      if (!python) python.emplace("encode", python_arguments(partial.place()));
      copy.from_python(*python);
    } else if (source.format.layout == FileLayout::kNumpy) {
      copy.from_numpy();
    } else if (source.format.layout == FileLayout::kTokenLines) {
      copy.from_token_lines();
    } else {
      copy.from_bytes();
    }
  }
}

}  // namespace sluice
