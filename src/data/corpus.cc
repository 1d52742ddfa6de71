#include "src/data/corpus.h"

#include <algorithm>
#include <iterator>
#include <sstream>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "sluice/core/log.h"
#include "sluice/core/numeric.h"
#include "sluice/core/text.h"
#include "src/data/encode/cache.h"
#include "src/data/encode/encoder.h"
#include "src/data/python.h"
#include "src/data/rows/datasets.h"
#include "src/data/rows/review.h"
#include "src/data/rows/selection.h"
#include "src/data/sources/files.h"
#include "src/data/tokenizer_files.h"

namespace sluice::data {
namespace {

namespace fs = std::filesystem;

// The token file of data.train or data.eval. Random data has an empty path.
struct Prepared {
  fs::path path;
  std::vector<int32_t> source_starts;  // as in Packing
};

struct Ticket {
  static Ticket parse(const std::string& text) {
    Ticket ticket;
    std::istringstream parts(text);
    for (Prepared* each : {&ticket.train, &ticket.eval}) {
      std::string path;
      std::string starts;
      std::getline(std::getline(parts, path, '\0'), starts, '\0');
      *each = {path, Json::parse(starts)};
    }
    return ticket;
  }
  // A path may hold any byte but this one.
  std::string text() const {
    return str(train.path.string(), '\0', to_text(train.source_starts), '\0', eval.path.string(),
               '\0', to_text(eval.source_starts));
  }

  Prepared train;
  Prepared eval;
};

// Nothing for a single source.
std::vector<std::string> names_of(const DataSources& sources, const std::string& key) {
  std::vector<std::string> names;
  for (size_t i = 0; sources.size() > 1 && i < sources.size(); ++i) {
    if (std::ranges::count(names, sources[i].label()) > 0) {
      throw InputError(key, " has two sources called ", to_text(sources[i].label()), ". Give each ",
                       "its own name, or keep one and raise its weight");
    }
    names.push_back(sources[i].label());
  }
  return names;
}

void review_answers(const formats::TokenFile& file, const std::vector<SourceFile>& sources,
                    const CorpusContext& context) {
  if (context.use != RecordUse::kPrompts || !context.answer_problem) return;
  for (int64_t index = 1; index < file.records(); index += 2) {
    const formats::Record record = file.record(index);
    std::vector<int32_t> bytes(record.tokens);
    file.read_ids(index, 0, bytes);
    if (const auto problem = context.answer_problem({bytes.begin(), bytes.end() - 1})) {
      throw InputError(sources.at(record.origin.file).describe(record.origin.line), " ", *problem);
    }
  }
}

Prepared prepare(const DataSources& listed, const std::string& key, const DataConfig& config,
                 const CorpusContext& context) {
  names_of(listed, key);
  if (is_random(listed, key) && context.use != RecordUse::kSequences) {
    throw InputError(key, " is `random`, but objective.type needs a file of ",
                     name_of(context.use));
  }
  if (listed.empty() || is_random(listed, key)) return {};
  const auto [sources, other_split] = find_sources(listed, config, key);
  if (!other_split.empty()) {
    // It is no surprise to somebody who evaluates.
    log::write(config.eval.sources.empty() ? log::Level::kWarning : log::Level::kInfo,
               str(key, " passes over ", other_split.size(), " file(s) that are named as another ",
                   "split, such as ", other_split.front(), ". To take a file, list it by name"));
  }
  Prepared prepared{
      cached_token_file(cache_folder(config.cache), Encoder(sources, listed, config, context))};
  for (int32_t file = 1; file < std::ssize(sources); ++file) {
    if (sources[file].source != sources[file - 1].source) prepared.source_starts.push_back(file);
  }
  return prepared;
}

// Text would be trained as it is, where the user meant a table.
void require_columns_used(const formats::TokenFile& file, const std::vector<SourceFile>& sources) {
  if (std::ranges::any_of(sources, [](const auto& it) { return !it.format.may_be_text(); })) return;
  for (int64_t index = 0; index < file.records(); ++index) {
    if (file.record(index).origin.line > 0) return;
  }
  throw InputError("data.columns is set, but ", sources.front().path, " is plain text. If it is a ",
                   "table, end its name in .csv or .tsv");
}

void require_trained_token(const Dataset& dataset, RecordUse use, const std::string& key) {
  if (use == RecordUse::kPrompts) return;  // their completions are
  const auto is_trained = [](int32_t target) { return target != kUntrained; };
  const int64_t rows = dataset.counts().rows;
  for (int64_t i = 0; i < rows; ++i) {
    if (std::ranges::any_of(dataset.row(i).targets, is_trained)) return;
  }
  throw InputError(key, " has no trained tokens in its ", format_count(rows), " rows. A record ",
                   "needs a label other than -100 after its first token, and within ",
                   "data.sequence_length");
}

void require_rows_of_each(const Corpus& corpus) {
  const std::vector<int64_t> rows = corpus.train->source_rows();
  for (size_t source = 0; source < corpus.train_names.size(); ++source) {
    if (rows[source] > 0) continue;
    throw InputError("data.train has the source ", to_text(corpus.train_names[source]), ", of ",
                     "which no record is left to train on. Remove it, or mend its records");
  }
}

// Null for an empty path.
std::shared_ptr<const Selection> select_records(const Prepared& prepared, const DataConfig& config,
                                                const CorpusContext& context,
                                                const Selection* held_out = nullptr) {
  const fs::path& path = prepared.path;
  if (path.empty()) return nullptr;
  if (std::error_code ignored; !fs::exists(path, ignored)) {
    throw InputError("this rank cannot see the prepared data ", path,
                     ". Set data.cache to a folder that all nodes share");
  }
  const Packing packing{context.sequence_length - context.answer_tokens, config.overlong,
                        config.pack, prepared.source_starts};
  return std::make_shared<const Selection>(std::make_shared<const formats::TokenFile>(path),
                                           packing, context.use,
                                           held_out != nullptr ? &held_out->file() : nullptr);
}

// The records of data.eval and data.train, where those are files.
struct Selections {
  Selections(const DataConfig& config, const CorpusContext& context, const Ticket& ticket)
      : are_one(config.eval.sources == config.train && ticket.eval.path == ticket.train.path),
        eval(select_records(ticket.eval, config, context)),
        train(select_records(ticket.train, config, context, are_one ? nullptr : eval.get())) {}

  bool are_one;
  std::shared_ptr<const Selection> eval;
  std::shared_ptr<const Selection> train;
};

// Fills in the datasets that come from files, and returns the copies that holding out has dropped.
template <class Data>
std::vector<Drop> fill_with(const Selections& selections, double share, Corpus& corpus) {
  if (selections.eval) corpus.eval = std::make_unique<Data>(selections.eval);
  if (!selections.train) return {};
  auto train = std::make_unique<Data>(selections.train);
  std::vector<Drop> copies;
  if (share > 0) {
    HeldOut<Data> held = train->hold_out(share);
    corpus.eval = std::make_unique<Data>(std::move(held.data));
    copies = std::move(held.copies);
  }
  corpus.train = std::move(train);
  corpus.holds_nothing_out = selections.are_one;
  corpus.encode_stats = EncodeStats::parse(selections.train->file().encode_stats());
  return copies;
}

std::vector<Drop> fill(const Selections& selections, RecordUse use, const DataConfig& config,
                       Corpus& corpus) {
  const double share = config.eval.held_out;
  corpus.train_names = names_of(config.train, "data.train");
  corpus.eval_names = share > 0 ? corpus.train_names : names_of(config.eval_sources(), "data.eval");
  return use == RecordUse::kSequences ? fill_with<Rows>(selections, share, corpus)
                                      : fill_with<PairDataset>(selections, share, corpus);
}

}  // namespace

std::string prepare_corpus(const DataConfig& config, const CorpusContext& context) {
  if (config.train.empty()) {
    throw InputError("data.train is not set; expected a file, a folder, a pattern or `random`");
  }
  return Ticket{prepare(config.train, "data.train", config, context),
                prepare(config.eval_sources(), "data.eval", config, context)}
      .text();
}

int64_t needed_row_length(const CorpusContext& context, const std::string& ticket) {
  const auto [train, eval] = Ticket::parse(ticket);
  int64_t longest = 0;
  for (const fs::path& path : {train.path, eval.path}) {
    if (path.empty()) continue;
    const formats::TokenFile file(path);
    for (int64_t i = 0; i < file.records(); i += context.use == RecordUse::kPrompts ? 2 : 1) {
      const formats::Record record = file.record(i);
      if (context.use == RecordUse::kSequences && record.kind != formats::RecordKind::kLabelled)
        continue;
      longest = std::max(longest, record.tokens + context.answer_tokens);
    }
  }
  return longest;
}

int64_t automatic_sequence_length(int64_t needed, int64_t model_limit) {
  return std::min(model_limit, std::max(DataConfig::kDefaultSequenceLength, needed));
}

std::string review_corpus(const DataConfig& config, const CorpusContext& context,
                          const std::string& ticket) {
  const Selections selections(config, context, Ticket::parse(ticket));
  const auto review = [&](const Selection* selection, const DataSources& listed,
                          const std::string& key) {
    if (selection == nullptr) return std::vector<SourceFile>();
    std::vector<SourceFile> sources = find_sources(listed, config, key).files;
    review_records(*selection, sources, key);
    review_answers(selection->file(), sources, context);
    return sources;
  };
  const auto train_files = review(selections.train.get(), config.train, "data.train");
  if (selections.train && !config.columns.empty()) {
    require_columns_used(selections.train->file(), train_files);
  }
  const auto eval_files = review(selections.eval.get(), config.eval_sources(), "data.eval");

  Corpus corpus;
  const std::vector<Drop> copies = fill(selections, context.use, config, corpus);
  if (corpus.train) require_rows_of_each(corpus);
  if (corpus.train) require_trained_token(*corpus.train, context.use, "data.train");
  if (corpus.eval) require_trained_token(*corpus.eval, context.use, "data.eval");

  std::string lines;
  if (selections.train) lines += list_dropped(*selections.train, copies, train_files, "data.train");
  if (selections.eval) lines += list_dropped(*selections.eval, {}, eval_files, "data.eval");
  return lines;
}

Corpus open_corpus(const DataConfig& config, const CorpusContext& context,
                   const std::string& ticket) {
  const auto random_rows = [&](int64_t rows, std::string_view purpose) {
    return std::make_unique<RandomRows>(
        RandomRows::Shape{rows, context.sequence_length, context.vocabulary},
        RandomKey(context.seed).with(purpose));
  };

  Corpus corpus;
  fill({config, context, Ticket::parse(ticket)}, context.use, config, corpus);
  if (!corpus.train) corpus.train = random_rows(context.random_train_rows, "data.train");
  if (!corpus.eval && config.eval.given()) {
    corpus.eval = random_rows(context.random_eval_rows, "data.eval");
  }
  return corpus;
}

std::vector<TokenRecord> first_segments(const DataConfig& config, const CorpusContext& context,
                                        const std::string& ticket, int64_t count) {
  const auto selection = select_records(Ticket::parse(ticket).train, config, context);
  if (!selection) throw InputError("data.train is `random`, which has no records to show");
  std::vector<TokenRecord> found;
  if (context.use != RecordUse::kSequences) {
    const PairDataset pairs(selection);
    for (int64_t row = 0; row < std::min(count, pairs.counts().rows); ++row) {
      std::ranges::move(pairs.sequences(row), std::back_inserter(found));
    }
    return found;
  }
  const formats::TokenFile& file = selection->file();
  for (Position at; std::ssize(found) < count && at.record < file.records();) {
    for (const Segment& segment : selection->next_row(at)) {
      if (std::ssize(found) == count) break;
      const std::vector<int32_t> room(segment.tokens);
      auto& [ids, labels] = found.emplace_back(TokenRecord{room, room});
      file.read_ids(segment.start.record, segment.start.token, ids);
      file.read_labels(segment.start.record, segment.start.token, labels);
    }
  }
  return found;
}

std::vector<std::string> first_answers(const DataConfig& config, const CorpusContext& context,
                                       const std::string& ticket, int64_t count) {
  if (context.use != RecordUse::kPrompts && context.use != RecordUse::kVerdicts) return {};
  const PairDataset pairs(select_records(Ticket::parse(ticket).train, config, context));
  std::vector<std::string> answers(std::min(count, pairs.counts().rows));
  for (int64_t row = 0; row < std::ssize(answers); ++row) {
    if (context.use == RecordUse::kPrompts) {
      answers[row] = Prompt(pairs.row(row)).answer;
    } else {
      answers[row] = JudgedChat(pairs.row(row)).is_good ? "good" : "bad";
    }
  }
  return answers;
}

namespace {

struct Stretch {
  size_t segment;
  bool is_trained;
  std::vector<int32_t> ids;
};

std::vector<Stretch> stretches_of(const std::vector<TokenRecord>& segments) {
  std::vector<Stretch> stretches;
  for (size_t segment = 0; segment < segments.size(); ++segment) {
    const auto& [ids, labels] = segments[segment];
    for (size_t i = 0; i < ids.size(); ++i) {
      const bool is_trained = labels[i] != kUntrained;
      if (i == 0 || is_trained != stretches.back().is_trained) {
        stretches.push_back({segment, is_trained});
      }
      stretches.back().ids.push_back(ids[i]);
    }
  }
  return stretches;
}

// As JSON, which shows blanks and keeps control characters from the terminal.
std::vector<std::string> spell(const std::vector<Stretch>& stretches,
                               const CorpusContext& context) {
  std::vector<std::string> texts;
  texts.reserve(stretches.size());
  for (const auto& [segment, is_trained, ids] : stretches) {
    const bool is_bytes =
        context.tokenizer == kByteTokenizer && std::ranges::max(ids) < kByteVocabulary;
    texts.push_back(is_bytes ? to_text(std::string(ids.begin(), ids.end())) : to_text(ids));
  }
  if (const auto tokenizer_json = find_tokenizer_json(context.tokenizer)) {
    std::vector<std::string> arguments{*tokenizer_json, str(context.vocabulary)};
    arguments.insert(arguments.end(), texts.begin(), texts.end());
    PythonCommand decoder("decode", arguments);
    for (std::string& text : texts) text = to_text(decoder.receive());
  }
  return texts;
}

}  // namespace

std::string describe_segments(const std::vector<TokenRecord>& segments,
                              const std::vector<std::string>& remarks,
                              const CorpusContext& context) {
  const std::vector<Stretch> stretches = stretches_of(segments);
  const std::vector<std::string> texts = spell(stretches, context);
  std::string lines;
  for (size_t i = 0; i < stretches.size(); ++i) {
    const size_t segment = stretches[i].segment;
    if (i == 0 || segment != stretches[i - 1].segment) {
      lines += str("\n", segment + 1, ": ", format_count(std::ssize(segments[segment].ids)),
                   " tokens\n");
    }
    lines += str(stretches[i].is_trained ? "  trained  " : "  context  ", texts[i], "\n");
    const bool is_last = i + 1 == stretches.size() || stretches[i + 1].segment != segment;
    if (is_last && !remarks.empty()) lines += str("  ", remarks.at(segment), "\n");
  }
  return lines;
}

}  // namespace sluice::data
