// What the page of one run and the page of several are both made of.
#pragma once

#include <string>
#include <vector>

#include "sluice/core/json.h"
#include "src/train/report/html.h"

namespace sluice::train {

// Null if there is none, so that a page can be made of any version's files.
Json lookup(const Json& object, const std::string& pointer);

// A string without its quotes, and any other value as JSON.
std::string plain(const Json& value);

// A choice of a plan: "host", or "40% device + 60% host".
std::string in_shares(const Json& choice);
// A config's values by their dotted keys.
Json dotted_settings(const Json& config);

// With tenths below a minute.
std::string format_seconds(double seconds);

Html table_row(const char* cell, const std::vector<Html>& cells);

// A whole page, with the style and the policy that all have.
Html document(const std::string& title, const Html& body);

}  // namespace sluice::train
