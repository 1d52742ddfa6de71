#include "src/data/corpus.h"

#include <future>
#include <numeric>
#include <set>
#include <sstream>

#include <nlohmann/json.hpp>

#include "sluice/core/numeric.h"
#include "src/data/encode/cache.h"
#include "src/data/sources/readers.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::data {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::SizeIs;

std::string repeated(const std::string& line, int count) {
  return join(std::vector<std::string>(count, line + "\n"), "");
}

// Records that differ, and start with their number.
std::string numbered(int first, int end) {
  std::string lines;
  for (int i = first; i < end; ++i) lines += str(R"({"input_ids": [)", i, ", 0]}\n");
  return lines;
}

// The tokens that have a target.
std::multiset<int32_t> inputs_of(const Dataset& data) {
  std::multiset<int32_t> inputs;
  for (int64_t i = 0; i < data.counts().rows; ++i) {
    const Row row = data.row(i);
    for (size_t at = 0; at < row.tokens.size(); ++at) {
      if (row.targets[at] != kUntrained) inputs.insert(row.tokens[at]);
    }
  }
  return inputs;
}

class CorpusTest : public ::testing::Test {
 protected:
  static constexpr const char* kShort = R"({"input_ids": [1, 2], "labels": [1, 2]})";
  static constexpr const char* kLong = R"({"input_ids": [1,2,3,4,5], "labels": [1,2,3,4,5]})";

  CorpusTest() { config.cache = cache; }

  void train_on(const std::string& name, const std::string& content) {
    config.train = at_paths({scratch.write(name, content)});
  }
  Corpus load() const {
    const std::string ticket = prepare_corpus(config, context);
    review_corpus(config, context, ticket);
    return open_corpus(config, context, ticket);
  }
  std::vector<int64_t> dropped_lines() const {
    std::istringstream listed(review_corpus(config, context, prepare_corpus(config, context)));
    std::vector<int64_t> lines;
    for (std::string line; std::getline(listed, line);) {
      lines.push_back(Json::parse(line).at("line"));
    }
    return lines;
  }
  auto loading() const {
    return [this] { load(); };
  }
  std::vector<fs::path> cached() const { return {fs::directory_iterator(cache), {}}; }

  ScratchFolder scratch;
  fs::path cache = scratch.path() / "cache";
  ScopedVariable no_python{"SLUICE_PYTHON", scratch.path() / "no-python"};
  DataConfig config;
  CorpusContext context{.tokenizer = "bytes", .vocabulary = 256, .sequence_length = 4};
};

TEST_F(CorpusTest, TextIsItsBytes) {
  train_on("a.txt", "ab\r\n\xFFz");
  const Corpus corpus = load();
  EXPECT_EQ(corpus.eval, nullptr);
  ASSERT_EQ(corpus.train->counts().rows, 1);
  EXPECT_THAT(corpus.train->row(0).tokens, ElementsAre('a', 'b', '\n', 255));
  EXPECT_THAT(corpus.train->row(0).targets, ElementsAre('b', '\n', 255, 'z'));
}

TEST_F(CorpusTest, RecordsNeedNoTokenizerAndKeepTheirOrder) {
  context.tokenizer.reset();
  train_on("a.jsonl",
           "\xEF\xBB\xBF{\"input_ids\": [5, 6], \"labels\": [-100, -100]}\r\n \r\n"
           "{\"input_ids\": [7, 8]}");
  const Corpus corpus = load();
  ASSERT_EQ(corpus.train->counts().rows, 2);
  EXPECT_THAT(corpus.train->row(0).targets, ElementsAre(kUntrained, kUntrained));
  EXPECT_THAT(corpus.train->row(1).targets, ElementsAre(8, kUntrained));
}

TEST_F(CorpusTest, ABadRecordIsNamedAndLeavesNothingBehind) {
  train_on("a.jsonl", str(kShort, "\n\n", R"({"input_ids": [256]})"));
  EXPECT_THAT(loading(), throws<InputError>("line 3 of", "a.jsonl", "is 256"));
  EXPECT_THAT(cached(), SizeIs(0));
}

TEST_F(CorpusTest, RefusesDataWithNothingToTrainOn) {
  EXPECT_THAT(loading(), throws<InputError>("data.train is not set"));
  train_on("a.jsonl", "\n\n");
  EXPECT_THAT(loading(), throws<InputError>("no records"));
  train_on("a.jsonl", R"({"input_ids": [1, 2], "labels": [1, -100]})");
  EXPECT_THAT(loading(), throws<InputError>("no trained tokens"));
}

TEST_F(CorpusTest, TextNeedsATokenizerThatSuitsTheModel) {
  train_on("a.txt", "text");
  context.vocabulary = 255;
  EXPECT_THAT(loading(), throws<InputError>("vocabulary of 256"));
  context.tokenizer.reset();
  EXPECT_THAT(loading(), throws<InputError>("needs a tokenizer", "model.tokenizer"));
  context.tokenizer = scratch.write("model/tokenizer.model", "").parent_path();
  EXPECT_THAT(loading(), throws<InputError>("no tokenizer.json", "save_pretrained"));
  scratch.write("model/tokenizer.json", "{}");
  EXPECT_THAT(loading(), throws<InputError>("no-python", "SLUICE_PYTHON"));
}

TEST_F(CorpusTest, DropsBadRecordsOnlyWithLeave) {
  const std::string endless(ByteReader::kMaxLineBytes + 1, '1');
  train_on("a.jsonl", str(kShort, "\n", endless, "\n{\n", R"({"input_ids": []})", "\n", kShort));
  EXPECT_THAT(loading(),
              throws<InputError>("line 2 of", "64.00 MiB", "data.skip_bad_records=true"));
  config.skip_bad_records = true;
  EXPECT_EQ(load().train->counts().records, 2);
  EXPECT_EQ(load().dropped_records(), 3);
  EXPECT_THAT(dropped_lines(), ElementsAre(2, 3, 4));
}

TEST_F(CorpusTest, DropsOverlongRecordsOnlyWithLeave) {
  train_on("a.jsonl", repeated(kShort, 99) + kLong);
  EXPECT_THAT(loading(),
              throws<InputError>("1 of 100 records", "line 100 of", "data.overlong=drop"));
  EXPECT_EQ(needed_row_length(context, prepare_corpus(config, context)), 5);

  train_on("a.jsonl", repeated(kLong, 2) + kShort + "\n" + R"({"input_ids": [1, 2, 3, 4, 5, 6]})");
  config.overlong = Overlong::kDrop;
  EXPECT_EQ(load().train->counts().tokens, 2 + 6);
  EXPECT_THAT(dropped_lines(), ElementsAre(1, 2));
  config.overlong = Overlong::kTruncate;
  EXPECT_EQ(load().train->counts().records, 4);
  EXPECT_THAT(dropped_lines(), ElementsAre());
}

TEST_F(CorpusTest, DropsWhatTruncatingLeavesNothingToTrainOf) {
  train_on("a.jsonl", str(kLong, "\n", R"({"input_ids": [1,2,3,4,5], "loss_mask": [1,0,0,0,1]})"));
  config.overlong = Overlong::kTruncate;
  EXPECT_EQ(load().train->counts().rows, 1);
  EXPECT_THAT(dropped_lines(), ElementsAre(2));
}

TEST(SequenceLengthTest, FollowsTheLongestChatUpToTheModelsLimit) {
  EXPECT_EQ(automatic_sequence_length(100, 8192), 2048);
  EXPECT_EQ(automatic_sequence_length(3000, 8192), 3000);
  EXPECT_EQ(automatic_sequence_length(3000, 1024), 1024);
}

TEST_F(CorpusTest, OverlongErrorRefusesEvenText) {
  config.overlong = Overlong::kError;
  train_on("a.txt", "12345");
  EXPECT_THAT(loading(), throws<InputError>("a.txt", "5 tokens", "data.overlong is error"));
}

TEST_F(CorpusTest, HoldsOutAShareButNeverNothingOrAll) {
  train_on("a.jsonl", numbered(0, 200));
  config.eval.held_out = 0.02;
  EXPECT_EQ(load().eval->counts().rows, 4);
  EXPECT_EQ(load().train->counts().rows, 196);
  config.eval.held_out = 1e-9;
  EXPECT_EQ(load().eval->counts().rows, 1);
  train_on("a.jsonl", kShort);
  EXPECT_THAT(loading(), throws<InputError>("none to train on"));
}

TEST_F(CorpusTest, DataWithNoCopiesHoldsOutTheRowsThatItAlwaysHas) {
  train_on("a.jsonl", numbered(0, 200));
  config.eval.held_out = 0.02;
  EXPECT_THAT(inputs_of(*load().eval), ElementsAre(45, 138, 177, 189));
}

TEST_F(CorpusTest, NoCopyOfAHeldOutRecordIsTrained) {
  config.train = at_paths(std::vector<std::string>(3, scratch.write("a.jsonl", numbered(0, 100))));
  config.eval.held_out = 0.1;
  const Corpus corpus = load();
  const std::multiset<int32_t> trained = inputs_of(*corpus.train);
  const std::multiset<int32_t> held = inputs_of(*corpus.eval);
  EXPECT_THAT(held, SizeIs(10));
  for (int32_t i = 0; i < 100; ++i) EXPECT_EQ(trained.count(i), held.contains(i) ? 0 : 3);
  EXPECT_EQ(corpus.dropped_records(), 20);
  EXPECT_THAT(dropped_lines(), SizeIs(20));

  train_on("a.jsonl", repeated(kShort, 200));
  EXPECT_THAT(loading(), throws<InputError>("1 of 1 different records", "none to train on"));
}

TEST_F(CorpusTest, HeldOutTextIsCutOutOfItsCopies) {
  std::string text(201, '\0');
  std::iota(text.begin(), text.end(), ' ');
  config.train = at_paths(std::vector<std::string>(3, scratch.write("a.txt", text)));
  config.eval.held_out = 0.2;
  for (context.sequence_length = 2; context.sequence_length < 20; ++context.sequence_length) {
    const Corpus corpus = load();
    const std::multiset<int32_t> trained = inputs_of(*corpus.train);
    const std::multiset<int32_t> held = inputs_of(*corpus.eval);
    EXPECT_NEAR(static_cast<double>(held.size()), 40, 12);
    for (int32_t id = ' '; id < ' ' + 200; ++id) {
      EXPECT_EQ(trained.count(id), held.contains(id) ? 0 : 3) << id;
    }
  }
}

TEST_F(CorpusTest, RecordsOfTheEvaluationFilesAreNotTrained) {
  train_on("a.jsonl", numbered(0, 4));
  config.eval.sources = at_paths({scratch.write("b.jsonl", numbered(2, 6))});
  EXPECT_THAT(inputs_of(*load().train), ElementsAre(0, 1));
  EXPECT_THAT(inputs_of(*load().eval), ElementsAre(2, 3, 4, 5));
  EXPECT_THAT(dropped_lines(), ElementsAre(3, 4));
  config.eval.sources = at_paths({scratch.write("copy.jsonl", numbered(0, 4))});
  EXPECT_THAT(loading(), throws<InputError>("never trained", "a share such as"));
  config.eval.sources = config.train;
  EXPECT_TRUE(load().holds_nothing_out);
  EXPECT_EQ(load().train->counts().rows, 4);
}

TEST_F(CorpusTest, RandomRowsAreFullAndFollowTheSeed) {
  config.train = config.eval.sources = at_paths({"random"});
  context = {.vocabulary = 5, .sequence_length = 99, .random_train_rows = 3, .random_eval_rows = 2};
  const Corpus corpus = load();
  EXPECT_EQ(corpus.train->counts().tokens, 3 * 99);
  EXPECT_EQ(corpus.eval->counts().rows, 2);

  const Row row = corpus.train->row(1);
  EXPECT_THAT(row.segment_lengths, ElementsAre(99));
  EXPECT_THAT(std::set(row.targets.begin(), row.targets.end()), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_TRUE(std::equal(row.tokens.begin() + 1, row.tokens.end(), row.targets.begin()));
  EXPECT_EQ(row.tokens, load().train->row(1).tokens);
  EXPECT_NE(row.tokens, corpus.train->row(0).tokens);
  EXPECT_NE(row.tokens, corpus.eval->row(1).tokens);
  context.seed = 1;
  EXPECT_NE(row.tokens, load().train->row(1).tokens);
}

TEST_F(CorpusTest, TheCacheGoesByContentAlone) {
  train_on("a.txt", "same");
  load();
  const fs::file_time_type long_ago = fs::last_write_time(cached().at(0)) - std::chrono::hours(1);
  fs::last_write_time(cached().at(0), long_ago);
  train_on("b.txt", "same");
  load();
  ASSERT_THAT(cached(), SizeIs(1));
  EXPECT_EQ(fs::last_write_time(cached().at(0)), long_ago);
  train_on("b.txt", "game");
  EXPECT_EQ(load().train->row(0).tokens.at(0), 'g');
}

TEST_F(CorpusTest, TheCacheMendsItself) {
  train_on("a.txt", "text");
  load();
  fs::resize_file(cached().at(0), 70);
  const fs::path abandoned = scratch.write("cache/old.sluice-partial", "");
  fs::last_write_time(abandoned, fs::last_write_time(abandoned) - std::chrono::days(8));
  const fs::path in_progress = scratch.write("cache/new.sluice-partial", "");
  EXPECT_THAT(load().train->row(0).tokens, ElementsAre('t', 'e', 'x', 't'));
  EXPECT_FALSE(fs::exists(abandoned));
  EXPECT_TRUE(fs::exists(in_progress));
}

TEST_F(CorpusTest, DamagedIdsAreMadeAgain) {
  train_on("a.txt", "text");
  load();
  File(cached().at(0), File::Mode::kUpdate).write(64, "n");
  EXPECT_THAT(load().train->row(0).tokens, ElementsAre('t', 'e', 'x', 't'));
}

TEST_F(CorpusTest, TheCacheIsPrivate) {
  train_on("a.txt", "text");
  load();
  EXPECT_EQ(fs::status(cache).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(cached().at(0)).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(CorpusTest, JobsMayFillTheCacheAtOnce) {
  train_on("a.txt", std::string(kMiB, 'a'));
  std::array<std::future<Corpus>, 4> jobs;
  for (auto& job : jobs) job = std::async(std::launch::async, [this] { return load(); });
  for (auto& job : jobs) EXPECT_EQ(job.get().train->counts().tokens, kMiB);
  EXPECT_THAT(cached(), SizeIs(1));
}

TEST_F(CorpusTest, SaysWhenTheCacheCannotServe) {
  train_on("a.txt", "text");
  const std::string ticket = prepare_corpus(config, context);
  fs::remove_all(cache);
  EXPECT_THAT([&] { open_corpus(config, context, ticket); }, throws<InputError>("all nodes"));
  config.cache = scratch.path() / "a.txt/cache";
  EXPECT_THAT(loading(), throws<InputError>("Set data.cache"));
}

TEST(CacheFolderTest, FollowsTheXdgRules) {
  const ScopedVariable home("HOME", "/home/a");
  const ScopedVariable unset("XDG_CACHE_HOME", std::nullopt);
  EXPECT_EQ(cache_folder(std::nullopt), "/home/a/.cache/sluice");
  const ScopedVariable set("XDG_CACHE_HOME", "/fast");
  EXPECT_EQ(cache_folder(std::nullopt), "/fast/sluice");
  EXPECT_EQ(cache_folder("mine"), fs::current_path() / "mine");
}

TEST_F(CorpusTest, SourcesShareNoRowAndEachHoldsOutItsShareAndItsCopies) {
  config.train = {{{scratch.write("a.jsonl", numbered(0, 41))}},
                  {{scratch.write("b.jsonl", numbered(50, 55) + numbered(0, 41))}}};
  config.pack = true;
  context.sequence_length = 4;
  EXPECT_THAT(load().train->source_rows(), ElementsAre(21, 23));

  config.pack = false;
  config.eval.held_out = 0.2;
  const Corpus corpus = load();
  EXPECT_THAT(corpus.eval->source_rows(), ElementsAre(8, 1));
  EXPECT_THAT(corpus.train->source_rows(), ElementsAre(33, 37));
  for (const int32_t held : inputs_of(*corpus.eval))
    EXPECT_FALSE(inputs_of(*corpus.train).contains(held));
}

}  // namespace
}  // namespace sluice::data
