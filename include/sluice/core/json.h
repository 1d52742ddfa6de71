// JSON as people write it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace sluice {

using Json = nlohmann::ordered_json;

// Accepts comments, trailing commas and a byte-order mark. A repeated key, or nesting more than
// 64 deep, is an InputError. `source` names the text in messages.
Json parse_json(std::string_view text, const std::string& source);

// Likewise, from a file of at most 16 MiB that must hold an object.
Json read_json_object(const std::filesystem::path& path);

// On one line, or indented. Bytes that are not UTF-8 are replaced instead of refused.
std::string to_text(const Json& value, int indent = -1);

// With U+FFFD in place of bytes that are not UTF-8.
std::string valid_utf8(const std::string& bytes);

}  // namespace sluice
