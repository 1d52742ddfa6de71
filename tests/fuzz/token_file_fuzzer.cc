#include <vector>

#include "src/formats/token_file.h"
#include "tests/fuzz/target.h"

void sluice::parse(std::string_view input) {
  const formats::TokenFile file(as_file(input));
  for (int64_t index = 0; index < file.records(); ++index) {
    const int64_t count = file.record(index).tokens;
    check(count >= 1 && count <= std::ssize(input), "a record of ", count, " tokens");
    std::vector<int32_t> tokens(count);
    file.read_ids(index, 0, tokens);
    file.read_labels(index, 0, tokens);
    file.digest(index);
  }
  file.verify();
}
