#include "src/data/encode/encoder.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "core/progress.h"
#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "sluice/core/log.h"
#include "sluice/core/numeric.h"
#include "src/data/chat_template.h"
#include "src/data/encode/cache.h"
#include "src/data/encode/stats.h"
#include "src/data/python.h"
#include "src/data/sources/files.h"
#include "src/data/sources/readers.h"
#include "src/data/sources/token_records.h"
#include "src/data/tokenizer_files.h"

namespace sluice::data {
namespace {

// Copies one source's tokens into a partial token file, from where that has got to.
struct SourceCopy {
  // The batches of Python's `encode` command. python/sluice/_data/batch.py is the other end.
  void from_python(PythonCommand& command) const;
  void from_bytes() const;
  void from_token_lines() const;
  void from_numpy() const;

  const SourceFile& source;
  int64_t vocabulary;
  bool skips_bad_records;
  PartialTokenFile& partial;
  std::function<void(int64_t bytes_read)> report;
  const int32_t file = partial.place().file;
  const int64_t skipped = partial.place().pieces;

 private:
  void write_batch(std::string_view content) const;
  void write_token_record(int64_t line, std::string_view json) const;
  void reach(int64_t pieces, int64_t bytes_read) const;
  void finish(std::string stats) const;
};

struct PartHeader {
  enum Kind : uint8_t {
    kOpenText,
    kText,
    kLabelled,
    kTokenRecord,
    kIds,
    kDropped,
    kAttachment
  } kind;
  formats::Link link;
  uint32_t bytes;
  int64_t line;
};

void write_numbers(const PartHeader& header, std::string_view payload, formats::Origin origin,
                   std::string_view attachment, formats::TokenFileWriter& writer) {
  std::vector<int32_t> numbers(payload.size() / sizeof(int32_t));
  if (!numbers.empty()) std::memcpy(numbers.data(), payload.data(), payload.size());
  const bool is_labelled = header.kind == PartHeader::kLabelled;
  const size_t tokens = is_labelled ? numbers.size() / 2 : numbers.size();
  writer.append(std::span(numbers).first(tokens));
  if (header.kind == PartHeader::kOpenText) return;
  const formats::RecordKind plain =
      header.kind == PartHeader::kIds ? formats::RecordKind::kTokens : formats::RecordKind::kText;
  writer.end_record(is_labelled ? formats::RecordKind::kLabelled : plain, origin,
                    std::span(numbers).subspan(tokens), header.link, attachment);
}

void SourceCopy::from_python(PythonCommand& command) const {
  for (;;) {
    const Json end = Json::parse(command.receive());
    write_batch(command.receive());
    report(end.at("bytes_read"));
    if (end.at("is_end")) {
      finish(to_text(end.at("notes")));
      return;
    }
    partial.reach({file, end.at("pieces"), to_text(end.at("notes"))});
  }
}

void SourceCopy::from_bytes() const {
  ByteReader reader(source.path);
  std::vector<int32_t> ids;
  int64_t blocks = 0;
  for (auto block = reader.next_block(); !block.empty(); block = reader.next_block()) {
    if (++blocks <= skipped) continue;
    ids.resize(block.size());
    std::ranges::transform(block, ids.begin(), [](unsigned char byte) { return byte; });
    partial.writer().append(ids);
    reach(blocks, reader.bytes_read());
  }
  partial.writer().end_record(formats::RecordKind::kText, {.file = file});
  finish(partial.place().stats);
}

void SourceCopy::from_token_lines() const {
  ByteReader reader(source.path);
  for (std::string line; reader.next_line(line);) {
    if (reader.line_number() <= skipped) continue;
    write_token_record(reader.line_number(), line);
    reach(reader.line_number(), reader.bytes_read());
  }
  finish(partial.place().stats);
}

// One dimension is a stream, like text. Two are a record a row.
void SourceCopy::from_numpy() const {
  constexpr int64_t kIdsAtOnce = int64_t{1} << 18U;
  const NumpyReader reader(source.path, vocabulary);
  const int64_t row = reader.row_length();
  for (int64_t done = skipped; done < reader.elements();) {
    const int64_t left = row > 0 ? row - (done % row) : reader.elements() - done;
    const int64_t count = std::min(left, kIdsAtOnce);
    partial.writer().append(reader.read(done, count));
    done += count;
    if (count == left) {
      partial.writer().end_record(
          row > 0 ? formats::RecordKind::kTokens : formats::RecordKind::kText,
          {file, row > 0 ? done / row : 0});
    }
    reach(done, reader.offset_of(done));
  }
  finish(partial.place().stats);
}

void SourceCopy::write_batch(std::string_view content) const {
  std::string_view attachment;
  while (!content.empty()) {
    PartHeader header{};
    check(content.size() >= sizeof header, "a batch ends within a header");
    std::memcpy(&header, content.data(), sizeof header);
    const std::string_view payload = content.substr(sizeof header, header.bytes);
    content.remove_prefix(sizeof header + payload.size());

    if (header.kind == PartHeader::kTokenRecord) {
      write_token_record(header.line, payload);
    } else if (header.kind == PartHeader::kDropped) {
      DroppedRecord{{file, header.line}, std::string(payload)}.list_in(partial.writer());
    } else if (header.kind == PartHeader::kAttachment) {
      attachment = payload;
    } else {
      write_numbers(header, payload, {file, header.line}, std::exchange(attachment, {}),
                    partial.writer());
    }
  }
}

void SourceCopy::write_token_record(int64_t line, std::string_view json) const {
  formats::TokenFileWriter& writer = partial.writer();
  std::vector<TokenRecord> samples;
  std::string reason = "has no tokens";
  try {
    if (std::ssize(json) > ByteReader::kMaxLineBytes) {
      throw RecordError("is over the limit of ", format_bytes(ByteReader::kMaxLineBytes),
                        " for a record. Split it into several");
    }
    samples = parse_token_record(json, vocabulary);
  } catch (const RecordError& problem) {
    if (!skips_bad_records) {
      throw InputError(source.describe(line), " ", problem.what(),
                       ". To leave out such records, set data.skip_bad_records=true");
    }
    reason = problem.what();
  }
  if (samples.empty()) DroppedRecord{{file, line}, reason}.list_in(writer);
  formats::Link link = formats::Link::kNone;
  for (const auto& [ids, labels] : samples) {
    writer.append(ids);
    writer.end_record(
        labels.empty() ? formats::RecordKind::kTokens : formats::RecordKind::kLabelled,
        {file, line}, labels, std::exchange(link, formats::Link::kSameRow));
  }
}

void SourceCopy::reach(int64_t pieces, int64_t bytes_read) const {
  partial.reach({file, pieces, partial.place().stats});
  report(bytes_read);
}

void SourceCopy::finish(std::string stats) const { partial.reach({file + 1, 0, std::move(stats)}); }

namespace fs = std::filesystem;

// Raise it when the same files would give other tokens, here or in python/sluice, so that what
// earlier versions cached is not used.
constexpr int kRevision = 5;

constexpr int64_t kAnnouncedBytes = 8 * kMiB;  // less is done too soon to need a word

Json python_request(const DataConfig& config, const std::optional<std::string>& chat_template,
                    const CorpusContext& context) {
  Json request{{"format", config.format ? Json(name_of(*config.format)) : Json()},
               {"columns", config.columns},
               {"encoder", encoder_settings(config, chat_template, context.vocabulary)}};
  if (context.use != RecordUse::kSequences) request["encoder"]["use"] = name_of(context.use);
  if (context.takes_images) request["encoder"]["takes_images"] = true;
  if (context.keeps_columns) request["encoder"]["keeps_columns"] = true;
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

Encoder::Encoder(std::vector<SourceFile> files, const DataSources& listed, const DataConfig& config,
                 const CorpusContext& context)
    : sources_(std::move(files)),
      vocabulary_(context.vocabulary),
      use_(context.use),
      is_bytes_(context.tokenizer == kByteTokenizer),
      skips_bad_records_(config.skip_bad_records) {
  const std::optional<std::string>& tokenizer = context.tokenizer;
  bool uses_python = false;
  bool may_have_records = false;
  for (const SourceFile& source : sources_) {
    if (use_ != RecordUse::kSequences && (source.format.is_plain_text() || !needs_python(source))) {
      throw InputError(str(source.path),
                       " holds plain text or token ids, but objective.type needs ", name_of(use_),
                       ". Give it records in JSON, CSV or Parquet");
    }
    if (!uses_python && source.format.is_plain_text()) {
      require_tokenizer(tokenizer, vocabulary_, str("the text in ", source.path));
    }
    uses_python |= needs_python(source);
    may_have_records |= needs_python(source) && !source.format.is_plain_text();
  }
  if (uses_python) tokenizer_json_ = find_tokenizer_json(tokenizer);
  // Plain text is not tokenized again for settings that have no bearing on it.
  DataConfig for_text;
  for_text.format = DataFormat::kText;
  const std::optional<std::string> chat_template =
      may_have_records ? chosen_chat_template(config, tokenizer) : std::nullopt;
  for (const DataSource& source : listed) {
    requests_.push_back(to_text(
        may_have_records ? python_request(config.of(source), chat_template, context)
                         : python_request(for_text, std::nullopt, {.vocabulary = vocabulary_})));
  }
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
    for (const auto& [name, path] : tokenizer_inputs(*tokenizer_json_)) paths.push_back(path);
  }
  return paths;
}

std::string Encoder::settings() const {
  std::string text = str("revision ", kRevision, is_bytes_ ? ", bytes, " : ", ", requests_[0]);
  if (skips_bad_records_) text += ", without bad records";
  for (const SourceFile& file : sources_) {
    text += str(", ", name_of(file.format.layout));
    if (requests_[file.source] != requests_[0]) text += requests_[file.source];
  }
  // The paths of images may be relative.
  if (Json::parse(requests_[0])["encoder"].contains("takes_images")) {
    for (const SourceFile& source : sources_)
      text += str(", in ", fs::absolute(source.path).parent_path());
    text += str(", from ", fs::current_path());
  }
  return text;
}

std::vector<std::string> Encoder::python_arguments(const SourcePlace& from) const {
  Json request = Json::parse(request_for(from.file));
  request["skip_bad_records"] = skips_bad_records_;
  request["skipped"] = from.pieces;
  request["notes"] = from.stats.empty() ? Json::object() : Json::parse(from.stats);
  std::vector<std::string> arguments{
      to_text(request), is_bytes_ ? kByteTokenizer : tokenizer_json_.value_or("").string()};
  for (int32_t file = from.file; file < std::ssize(sources_); ++file) {
    const SourceFile& source = sources_[file];
    if (request_for(file) != request_for(from.file)) break;
    if (!needs_python(source)) continue;
    arguments.insert(arguments.end(),
                     {str(file), str(name_of(source.format.layout)), str(source.format.compression),
                      source.path, source.dataset});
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

  log::Progress progress("Tokenizing", starts.back());
  const log::LiveText live;
  live.show("Preparing the data");
  std::optional<PythonCommand> python;
  for (int32_t file = partial.place().file; file < std::ssize(sources_); ++file) {
    const SourceFile& source = sources_[file];
    const SourceCopy copy{source, vocabulary_, skips_bad_records_, partial,
                          [&](int64_t bytes_read) {
                            live.clear();
                            progress.reach(starts[file] + bytes_read);
                          }};
    if (file > 0 && request_for(file) != request_for(file - 1)) python.reset();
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

}  // namespace sluice::data
