#include <sys/stat.h>

#include "src/data/sources/files.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::data {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

class SourcesTest : public ::testing::Test {
 protected:
  std::vector<std::string> found(std::vector<std::string> names,
                                 const std::string& key = "data.train") const {
    for (std::string& name : names) name = scratch.path() / name;
    std::vector<std::string> paths;
    for (const SourceFile& source :
         find_sources(at_paths(names), {.train = at_paths({scratch.path() / "d"})}, key).files) {
      paths.push_back(source.path.lexically_relative(scratch.path()));
    }
    return paths;
  }
  auto finding(const std::string& name) const {
    return [this, name] { found({name}); };
  }
  FileLayout layout_of(const std::string& name, const std::string& content,
                       std::optional<DataFormat> given = std::nullopt) const {
    return detect_format(scratch.write(name, content), {.format = given}).layout;
  }

  ScratchFolder scratch;
};

TEST_F(SourcesTest, ExpandsFoldersPatternsAndLists) {
  for (const char* name :
       {"d/b.txt", "d/a.md", "d/sub/c.txt", "d/.hidden", "d/.git/x", "[1].txt"}) {
    scratch.write(name, "text");
  }
  scratch.write("d/empty.txt", "");
  fs::create_directory_symlink("..", scratch.path() / "d/sub/loop");

  EXPECT_THAT(found({"d"}), ElementsAre("d/a.md", "d/b.txt", "d/sub/c.txt"));
  EXPECT_THAT(found({"d/*.txt"}), ElementsAre("d/b.txt"));
  EXPECT_THAT(found({"d/**/*.txt"}), ElementsAre("d/b.txt", "d/sub/c.txt"));
  EXPECT_THAT(found({"d/b.txt", "[1].txt"}), ElementsAre("d/b.txt", "[1].txt"));
}

TEST_F(SourcesTest, SaysWhyThereAreNoFiles) {
  scratch.write("empty.txt", "");
  ASSERT_EQ(mkfifo((scratch.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(finding("emtpy.txt"), throws<InputError>("data.train", "not exist", "empty.txt"));
  EXPECT_THAT(finding("*.md"), throws<InputError>("matches nothing"));
  EXPECT_THAT(finding("empty.txt"), throws<InputError>("is empty"));
  EXPECT_THAT(finding("pipe"), throws<InputError>("regular file"));
}

TEST_F(SourcesTest, DoesNotTrainOnTheReadmeOfADataset) {
  scratch.write("d/README.md", "About");
  scratch.write("d/train.jsonl", R"({"input_ids": [1, 2]})");
  EXPECT_THAT(finding("d"), throws<InputError>("README.md", "train.jsonl"));
}

TEST_F(SourcesTest, KeepsADatasetsSplitsApart) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"d/train-00000-of-00001.jsonl", "d/test-00000-of-00001.jsonl"},
      {"d/chats.jsonl", "d/Validation.jsonl"},
      {"d/latest.jsonl", "d/my_dev2.jsonl"},
      {"d/train/dev_notes.jsonl", "d/val/0.jsonl"},
      {"d/eval_suite/alpaca_eval.train.jsonl", "d/eval_suite/alpaca_eval.test.jsonl"},
      {"d/training_data/a.jsonl", "d/more/test.jsonl"},
      {"d/unit_test_writing.jsonl", "d/chats_test.jsonl"},
      {"d/extra/train.jsonl", "d/training_data/test.jsonl"},
      {"d/extra/train.jsonl", "d/training_data/chats_test.jsonl"},
      {"d/wiki.train.txt", "d/wiki.valid.txt"},
      {"d/A test of time.txt", "d/test.txt"},
  };
  for (const auto& [trained, held] : cases) {
    fs::remove_all(scratch.path() / "d");
    scratch.write(trained, "text");
    scratch.write(held, "text");
    EXPECT_THAT(found({"d"}), ElementsAre(trained));
    EXPECT_THAT(found({"d/**/*.*"}), ElementsAre(trained));
    EXPECT_THAT(found({"d/"}, "data.eval"), ElementsAre(held));
    EXPECT_THAT(found({trained, held}), ElementsAre(trained, held));
  }
}

TEST_F(SourcesTest, TakesAllOfAFolderThatIsOneSplit) {
  for (const char* name : {"d/test-1.jsonl", "d/test-2.jsonl", "e/a.jsonl", "e/test.jsonl"}) {
    scratch.write(name, "text");
  }
  EXPECT_THAT(found({"d"}), ElementsAre("d/test-1.jsonl", "d/test-2.jsonl"));
  EXPECT_THAT(found({"e"}, "data.eval"), ElementsAre("e/a.jsonl", "e/test.jsonl"));
}

TEST_F(SourcesTest, ADocumentMayStartLikeJson) {
  scratch.write("d/a.txt", "Once upon a time");
  scratch.write("d/b.txt", R"({"a": 1} is an object)");
  EXPECT_THAT(finding("d"), throws<InputError>("b.txt", "data.format=text"));
  scratch.write("d/c.txt", "The end");
  const Sources sources = find_sources(at_paths({scratch.path() / "d"}), {}, "data.train");
  EXPECT_EQ(sources.files.at(1).format.layout, FileLayout::kText);
}

TEST_F(SourcesTest, TellsLayoutsByContentAndName) {
  using enum FileLayout;
  EXPECT_EQ(layout_of("a.txt", "[Enter HAMLET] {aside}"), kText);
  EXPECT_EQ(layout_of("a.txt", "Speak, speak\n\tindented\nf(a,b)"), kText);
  EXPECT_EQ(layout_of("a.txt", "Title\r\nprompt\tcompletion"), kUnknown);
  EXPECT_EQ(layout_of("a.JSONL", "oops"), kJson);
  EXPECT_EQ(layout_of("a", "\xEF\xBB\xBF\n{ \"messages\": []}"), kJson);
  EXPECT_EQ(layout_of("a", R"({"id": 1, "input_ids": [1]})"), kTokenLines);
  EXPECT_EQ(layout_of("a", R"({"text": "a", "meta": {"input_ids": [1]}})"), kJson);
  EXPECT_EQ(layout_of("a.txt", "PAR1\x15"), kParquet);
  EXPECT_EQ(layout_of("a.tsv.GZ", "\x1F\x8B\x08"), kTsv);
  EXPECT_EQ(layout_of("a", R"({"log": 1})", DataFormat::kText), kText);
  EXPECT_EQ(layout_of("a.txt", "instruction,output", DataFormat::kAlpaca), kCsv);
}

TEST_F(SourcesTest, NeverTakesAnotherKindOfFileForText) {
  const std::vector<std::array<std::string, 3>> cases{
      {"a.txt", "BZh91AY&SY", "bzip2"},
      {"a.xlsx", "PK\x03\x04", "Office document"},
      {"a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS"},
      {"a.parquet", "<html>Not found</html>", "despite its name"},
      {"a.bin", std::string("\1\0\2\0", 4), "binary"},
  };
  for (const auto& [name, content, cause] : cases) {
    scratch.write(name, content);
    EXPECT_THAT(finding(name), throws<InputError>(name, cause));
  }
}

}  // namespace
}  // namespace sluice::data
