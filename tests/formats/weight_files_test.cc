#include "src/formats/weight_files.h"

#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::formats {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

class WeightFilesTest : public ::testing::Test {
 protected:
  // Tensors of 32, 8 and 8 bytes.
  void write_model(int64_t max_file_bytes) {
    const WeightWriter writer(
        folder, {{"a", DType::kFp32, {8}}, {"b", DType::kFp32, {2}}, {"c", DType::kBf16, {4}}},
        max_file_bytes);
    std::vector<float> values{1, 2, 3, 4};
    writer.write("c", 0, buffer_of(values));
    writer.sync();
  }
  auto opening() {
    return [this] { WeightReader{folder}; };
  }

  ScratchFolder scratch;
  fs::path folder = scratch.path();
};

TEST_F(WeightFilesTest, ASmallModelIsOneFileWithNoIndex) {
  write_model(48);
  EXPECT_FALSE(fs::exists(folder / "model.safetensors.index.json"));
  EXPECT_EQ(SafetensorsReader(folder / "model.safetensors").metadata().at("format"), "pt");
  EXPECT_THAT(WeightReader(folder).names(), ElementsAre("a", "b", "c"));
}

TEST_F(WeightFilesTest, ALargeModelIsShardedAndReadAsOne) {
  write_model(16);
  EXPECT_EQ(SafetensorsReader(folder / "model-00001-of-00002.safetensors").tensors().size(), 1);

  const WeightReader reader(folder);
  EXPECT_EQ(reader.find("c")->stored_type, "BF16");
  EXPECT_EQ(reader.find("d"), nullptr);
  std::vector<float> values(2);
  reader.read("c", 2, buffer_of(values));
  EXPECT_THAT(values, ElementsAre(3, 4));
}

TEST_F(WeightFilesTest, NamesAMissingShard) {
  write_model(16);
  fs::remove(folder / "model-00002-of-00002.safetensors");
  EXPECT_THAT(opening(), throws<InputError>("model-00002-of-00002.safetensors", "is missing"));
}

TEST_F(WeightFilesTest, RefusesAnIndexThatIsWrong) {
  write_model(16);
  const std::vector<std::pair<std::string, std::string>> cases{
      {"{}", "no weight_map"},
      {R"({"weight_map": {"a": "../model.safetensors"}})", "a file beside it"},
      {R"({"weight_map": {"a": "model-00002-of-00002.safetensors"}})", "no such tensor"},
  };
  for (const auto& [index, cause] : cases) {
    scratch.write("model.safetensors.index.json", index);
    EXPECT_THAT(opening(), throws<InputError>(cause));
  }
}

TEST_F(WeightFilesTest, SaysWhatToDoWithoutSafetensors) {
  EXPECT_THAT(opening(), throws<InputError>("random weights"));
  scratch.write("pytorch_model.bin", "");
  EXPECT_THAT(opening(), throws<InputError>("pytorch_model.bin", "pickle", "save_pretrained"));
}

}  // namespace
}  // namespace sluice::formats
