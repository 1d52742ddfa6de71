#include "core/fields.h"

#include <gmock/gmock.h>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "sluice/core/stream.h"
#include "tests/support/devices.h"  // every file that prints a DeviceKind must do it the same way
#include "tests/support/errors.h"

namespace sluice {
namespace {

using testing::ElementsAre;

template <class T>
std::optional<T> read(const Codec<T>& codec, const char* json) {
  return codec.read(Json::parse(json));
}

TEST(CodecTest, IntegersMayBeWrittenAsFloatsButMustBeWholeAndInRange) {
  const Codec<int64_t> codec = codec::integer(1, 1000);
  EXPECT_EQ(read(codec, "1e3"), 1000);
  for (const char* bad : {"0", "1001", "1.5", "\"1\"", "true", "18446744073709551615", "1e300"}) {
    EXPECT_EQ(read(codec, bad), std::nullopt) << bad;
  }
  EXPECT_EQ(codec.expected, "a whole number from 1 to 1,000");
}

TEST(CodecTest, NumbersRespectOpenEnds) {
  const Codec<double> share = codec::number({.max = 1, .excludes_max = true});
  EXPECT_EQ(read(share, "0"), 0);
  EXPECT_EQ(read(share, "1"), std::nullopt);
  EXPECT_EQ(share.expected, "a number from 0 to below 1");
  EXPECT_EQ(read(codec::number({.excludes_min = true}), "0"), std::nullopt);
}

TEST(CodecTest, SizesTakeBinaryAndDecimalUnits) {
  const Codec<int64_t> codec = codec::bytes();
  EXPECT_EQ(read(codec, R"("1.5GiB")"), 1536 * kMiB);
  EXPECT_EQ(read(codec, R"("500 MB")"), 500'000'000);
  EXPECT_EQ(read(codec, R"("2g")"), 2 * kGiB);
  for (const char* bad : {R"("GiB")", R"("-1GiB")", R"("3 apples")", R"("1 GiB more")"}) {
    EXPECT_EQ(read(codec, bad), std::nullopt) << bad;
  }
  for (const int64_t size : {int64_t{0}, int64_t{1001}, 3 * kMiB, 24 * kGiB}) {
    EXPECT_EQ(codec.read(codec.write(size)), size);
  }
}

TEST(CodecTest, AChoiceMayBeNarrowed) {
  const Codec<Tier> codec = codec::choice<Tier>({Tier::kDevice, Tier::kHost});
  EXPECT_EQ(read(codec, R"("host")"), Tier::kHost);
  EXPECT_EQ(read(codec, R"("nvme")"), std::nullopt);
  EXPECT_EQ(codec.expected, "one of device, host");
}

class FieldsTest : public testing::Test {
 protected:
  FieldsTest() {
    fields.add("output", output, codec::text(), "");
    fields.add("train.steps", steps, codec::or_null(codec::integer(1)), "");
    fields.add("train.device", device, codec::or_auto(codec::choice<DeviceKind>()), "");
    fields.add("data.shuffle", shuffle, codec::boolean(), "");
    fields.add("data.files", files, codec::paths(), "");
  }

  auto reading(const char* json) {
    return [this, json] { fields.read(Json::parse(json), "run.json"); };
  }

  auto overriding(const char* assignment) {
    return [this, assignment] { fields.apply_override(assignment); };
  }

  std::string output = "runs/a";
  std::optional<int64_t> steps = 10;
  std::optional<DeviceKind> device;
  bool shuffle = true;
  std::vector<std::string> files;
  Fields fields;
};

TEST_F(FieldsTest, ReadsWhatIsNamedAndKeepsTheRest) {
  reading(R"({"train": {"steps": null, "device": "cpu"}, "data": {"files": "a.txt"}})")();
  EXPECT_EQ(steps, std::nullopt);
  EXPECT_EQ(device, DeviceKind::kCpu);
  EXPECT_THAT(files, ElementsAre("a.txt"));
  EXPECT_EQ(output, "runs/a");
  EXPECT_TRUE(shuffle);
}

TEST_F(FieldsTest, WritesWhatItCanReadBack) {
  const Json defaults = fields.to_json();
  EXPECT_EQ(to_text(defaults), R"({"output":"runs/a","train":{"steps":10,"device":"auto"},)"
                               R"("data":{"shuffle":true,"files":[]}})");
  reading(R"({"train": {"steps": 3, "device": "cuda"}, "data": {"files": ["a", "b"]}})")();
  fields.read(defaults, "the defaults");
  EXPECT_EQ(fields.to_json(), defaults);
}

TEST_F(FieldsTest, TheFieldsTypeDecidesHowAnOverrideIsRead) {
  EXPECT_EQ(fields.apply_override("train.steps=2024"), "train.steps");
  EXPECT_EQ(steps, 2024);
  fields.apply_override("output=2024");
  EXPECT_EQ(output, "2024");
  fields.apply_override("output=runs/lr=3");
  EXPECT_EQ(output, "runs/lr=3");
  fields.apply_override(R"(data.files=["a", "b"])");
  EXPECT_THAT(files, ElementsAre("a", "b"));
  fields.apply_override(R"(train={"device": "cpu"})");
  EXPECT_EQ(device, DeviceKind::kCpu);
}

TEST_F(FieldsTest, ABadValueIsNamedWithItsSourceAndWhatWasExpected) {
  EXPECT_THAT(reading(R"({"train": {"device": "tpu"}})"),
              throws<InputError>(R"(train.device is "tpu" in run.json)", "cpu, cuda, or auto"));
  EXPECT_THAT(reading(R"({"train": 5})"), throws<InputError>("an object of settings"));
  EXPECT_THAT(overriding("data.shuffle=yes"), throws<InputError>("command line", "true or false"));
  EXPECT_THAT(overriding("output="), throws<InputError>("expected a string"));
  EXPECT_THAT(overriding("steps"), throws<InputError>("key=value"));
  EXPECT_EQ(device, std::nullopt);
}

TEST_F(FieldsTest, AnUnknownKeyGetsASuggestion) {
  EXPECT_THAT(overriding("train.stpes=1"), throws<InputError>("Did you mean train.steps?"));
  EXPECT_THAT(overriding("train.shuffle=false"), throws<InputError>("Did you mean data.shuffle?"));
  EXPECT_THAT(reading(R"({"trian": {}})"), throws<InputError>("Did you mean train?"));
  EXPECT_THAT(overriding("zzzzzzzz=1"), throws<InputError>("unknown key", "sluice keys"));
}

TEST_F(FieldsTest, AnOptionalSectionIsNullUntilItOrOneOfItsKeysIsGiven) {
  bool given = false;
  int64_t size = 4;
  fields.add_optional_section("cache", given, "");
  fields.add("cache.size", size, codec::integer(1), "");
  const auto after = [&](const char* assignment) {
    fields.apply_override(assignment);
    return to_text(fields.to_json()["cache"]);
  };
  EXPECT_EQ(after("output=a"), "null");
  EXPECT_EQ(after("cache={}"), R"({"size":4})");
  EXPECT_EQ(after("cache=null"), "null");
  EXPECT_EQ(after("cache.size=5"), R"({"size":5})");
  EXPECT_EQ(after(R"(cache={"size": 6})"), R"({"size":6})");
  EXPECT_THAT(overriding("cache=5"), throws<InputError>("an object of settings, or null"));
  EXPECT_THAT(overriding("cache.sise=5"), throws<InputError>("Did you mean cache.size?"));
}

}  // namespace
}  // namespace sluice
