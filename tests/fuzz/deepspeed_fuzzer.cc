// The input is a DeepSpeed file.
#include <string_view>

#include "core/fields.h"
#include "src/config/deepspeed/read.h"
#include "src/train/config.h"
#include "tests/fuzz/target.h"

void sluice::parse(std::string_view input) {
  Config config;
  Fields fields = config.fields();
  const deepspeed::Account account = deepspeed::read(as_file(input), /*ranks=*/2, {}, fields);
  for (const deepspeed::Account::Line& line : account.lines) {
    check(!line.reason.empty(), line.key, " has no verdict");
  }
}
