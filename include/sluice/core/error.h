#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "sluice/core/text.h"

namespace sluice {

// Something failed while running. A message gives what was found, what was expected and the remedy.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const std::string& first, const Parts&... rest)
      : std::runtime_error(sluice::str(first, rest...)) {}  // c10 has a str() too
};

// The user's config, model or data cannot be used, and nothing has been changed.
class InputError : public Error {
 public:
  using Error::Error;
};

// Guards an invariant of Sluice itself. Never for users' input.
template <class... Parts>
void check(bool holds, const Parts&... what) {
  if (!holds) throw Error("internal error: ", what...);
}

// A cast between integer types that throws instead of losing bits.
template <class To, class From>
To narrow(From value) {
  const To result = static_cast<To>(value);
  check(static_cast<From>(result) == value && (result > To{}) == (value > From{}), value,
        " does not fit ", 8 * sizeof(To), " bits");
  return result;
}

}  // namespace sluice
