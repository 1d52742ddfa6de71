// Recognizes the files that people pass by mistake, so that a refusal can give the true cause.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "sluice/core/file.h"

namespace sluice::formats {

struct Signature {
  std::string_view what;    // completes "the file is ..."
  std::string_view remedy;  // a sentence; empty if it depends on what was wanted
};

// The start of a file: enough to tell its kind.
std::string read_head(const File& file);

// What a file that starts with `head` is, if it is a known kind that Sluice does not read.
std::optional<Signature> recognize(std::string_view head);

}  // namespace sluice::formats
