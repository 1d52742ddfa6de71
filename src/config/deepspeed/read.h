// Takes Sluice's settings from a DeepSpeed or Ratel config.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "src/config/deepspeed/account.h"

namespace sluice {
class Fields;
}

namespace sluice::config::deepspeed {

// Sets `fields` as `file` asks for a job of `ranks`, but for those that the user has `given`.
// An InputError if the file is malformed, or asks for training that Sluice cannot do.
Account read(const std::filesystem::path& file, int ranks, const std::set<std::string>& given,
             Fields& fields);

}  // namespace sluice::config::deepspeed
