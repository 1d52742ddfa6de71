// From the user's files to datasets, in two stages: one rank prepares, then every rank opens.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/data/config.h"
#include "src/data/dataset.h"
#include "src/data/encode/stats.h"
#include "src/data/sources/token_records.h"

namespace sluice::data {

// What the data must suit.
struct CorpusContext {
  // "bytes", or a folder or file with a tokenizer; nothing, if the model came without one.
  std::optional<std::string> tokenizer;
  int64_t vocabulary = 0;
  int64_t sequence_length = 0;  // data.sequence_length, with its default resolved
  uint64_t seed = 0;
  int64_t random_train_rows = 0;  // how many rows `random` stands for
  int64_t random_eval_rows = 0;
  RecordUse use = RecordUse::kSequences;
  int64_t answer_tokens = 0;  // of a row, which a prompt must leave free
  // What is wrong with a prompt's answer, if anything. May be null.
  std::function<std::optional<std::string>(const std::string&)> answer_problem;
  bool takes_images = false;
  bool keeps_columns = false;  // all of a prompt's record, for reward functions
};

struct Corpus {
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> eval;  // null without data.eval
  // Of the sources of each, if it has several.
  std::vector<std::string> train_names;
  std::vector<std::string> eval_names;
  EncodeStats encode_stats;        // on data.train
  bool holds_nothing_out = false;  // the user has named the same files for both

  int64_t dropped_records() const { return train->counts().dropped_records; }
};

// Turns the files into token files, unless the cache has those already. The length of a row has no
// bearing on it. Returns a ticket: a short text that the functions below need.
std::string prepare_corpus(const DataConfig& config, const CorpusContext& context);

// The shortest row in which no record that must stay whole is overlong; 0 if there is none.
int64_t needed_row_length(const CorpusContext& context, const std::string& ticket);

// What data.sequence_length=auto stands for, given that length.
int64_t automatic_sequence_length(int64_t needed, int64_t model_limit);

// Refuses data that would lose records unasked, in rows of the context's length. Returns the
// content of dropped.jsonl.
std::string review_corpus(const DataConfig& config, const CorpusContext& context,
                          const std::string& ticket);

Corpus open_corpus(const DataConfig& config, const CorpusContext& context,
                   const std::string& ticket);

// The first `count` segments of data.train in the order of its files, each with a label for every
// id. A segment is a record, or the piece of one that a row holds. A pair counts as one, and gives
// two.
std::vector<TokenRecord> first_segments(const DataConfig& config, const CorpusContext& context,
                                        const std::string& ticket, int64_t count);

// For prompts and verdicts: the answer that goes with each of those, or "good" or "bad".
std::vector<std::string> first_answers(const DataConfig& config, const CorpusContext& context,
                                       const std::string& ticket, int64_t count);

// For people to read: the segments' text, with a line for each stretch that is trained or is not.
// Where there is no tokenizer, their ids. `remarks` is empty, or has a line for each segment.
std::string describe_segments(const std::vector<TokenRecord>& segments,
                              const std::vector<std::string>& remarks,
                              const CorpusContext& context);

}  // namespace sluice::data
