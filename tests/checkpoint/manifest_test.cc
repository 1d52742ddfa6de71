#include "src/checkpoint/manifest.h"

#include <gtest/gtest.h>

#include "src/checkpoint/checksum.h"
#include "tests/support/errors.h"

namespace sluice::checkpoint {
namespace {

Manifest example() {
  return {.step = 7,
          .run = {{"updates", 6}},
          .files = {{"rank-0.safetensors", 100, "aa"}, {"rank-1.safetensors", 100, "bb"}},
          .parameters = {{"w", {"layer 0", {2, 3}, {{0, 124, 4}, {1, 0, 2}}}}}};
}

// The example's text with one part replaced, and a checksum that suits the result.
auto parsing_with(const std::string& part, const std::string& replacement) {
  std::string text = example().to_text();
  text.replace(text.find(part), part.size(), replacement);
  text.erase(text.rfind(",\"checksum\""));
  text += str(",\"checksum\":\"", Checksum::to_hex(Checksum::of(text)), "\"}\n");
  return [text] { Manifest::parse(text, "it"); };
}

TEST(ChecksumTest, IsXxh3) { EXPECT_EQ(Checksum::to_hex(Checksum::of("")), "2d06800538d394c2"); }

TEST(ManifestTest, ReadsWhatItWrote) {
  const Manifest read = Manifest::parse(example().to_text(), "it");
  EXPECT_EQ(read.step, 7);
  EXPECT_EQ(read.parameters.at("w").ranges.at(0).first, 124);
  EXPECT_EQ(read.to_text(), example().to_text());
}

TEST(ManifestTest, NoticesEveryAlteredByteAndEveryTruncation) {
  const std::string text = example().to_text();
  for (size_t at = 0; at < text.size(); ++at) {
    std::string altered = text;
    altered[at] ^= 1;
    EXPECT_THAT([&] { Manifest::parse(altered, "it"); }, throws<InputError>("it is damaged"));
    EXPECT_THAT([&] { Manifest::parse(text.substr(0, at), "it"); }, throws<InputError>("damaged"));
  }
}

TEST(ManifestTest, TellsALaterFormatFromDamage) {
  EXPECT_THAT(parsing_with("\"version\":1", "\"version\":2"), throws<NewerFormat>("Upgrade"));
}

TEST(ManifestTest, RefusesWhatDoesNotAddUp) {
  EXPECT_THAT(parsing_with("[1,0,2]", "[1,0,1]"), throws<InputError>("do not cover"));
  EXPECT_THAT(parsing_with("[1,0,2]", "[2,0,2]"), throws<InputError>("out of range"));
  EXPECT_THAT(parsing_with("[2,3]", "[4000000000,4000000000]"), throws<InputError>("out of range"));
  EXPECT_THAT(parsing_with("rank-1", "../rank-1"), throws<InputError>("outside"));
}

}  // namespace
}  // namespace sluice::checkpoint
