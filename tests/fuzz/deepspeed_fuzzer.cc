// The input is a DeepSpeed file.
#include <string_view>

#include "core/fields.h"
#include "src/config/config.h"
#include "src/config/deepspeed/read.h"
#include "tests/fuzz/target.h"

void sluice::parse(std::string_view input) {
  config::Config config;
  Fields fields = config.fields();
  const config::deepspeed::Account account =
      config::deepspeed::read(as_file(input), /*ranks=*/2, {}, fields);
  for (const config::deepspeed::Account::Line& line : account.lines) {
    check(!line.reason.empty(), line.key, " has no verdict");
  }
}
