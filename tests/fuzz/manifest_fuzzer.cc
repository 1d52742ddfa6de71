// The input is a manifest up to its checksum. That is added here: no mutation would hit on it.
#include <string>

#include "src/checkpoint/checksum.h"
#include "src/checkpoint/manifest.h"
#include "tests/fuzz/target.h"

void sluice::parse(std::string_view input) {
  const std::string checksum =
      checkpoint::Checksum::to_hex(checkpoint::Checksum::of(std::string(input)));
  const std::string text = str(input, R"(,"checksum":")", checksum, "\"}\n");

  const std::string saved = checkpoint::Manifest::parse(text, "the input").to_text();
  must_succeed([&] {
    const std::string again = checkpoint::Manifest::parse(saved, "its copy").to_text();
    check(again == saved, saved, " is read as ", again);
  });
}
