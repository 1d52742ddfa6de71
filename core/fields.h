// Config fields. A component declares each of its settings once, with a key, a type and a line of
// help; reading a file, overrides, printing and the reference page all derive from that.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"
#include "sluice/core/text.h"

namespace sluice {

// How a value of type T is written in JSON, and which values are valid.
template <class T>
struct Codec {
  std::string expected;                               // completes "expected ..."
  std::function<std::optional<T>(const Json&)> read;  // nothing, if the value is not valid
  std::function<Json(const T&)> write;
};

// Beyond this, a double cannot hold every whole number.
inline constexpr int64_t kLargestExactInteger = int64_t{1} << 53U;

namespace codec {

struct Interval {
  double min = 0;
  double max = std::numeric_limits<double>::max();
  bool excludes_min = false;
  bool excludes_max = false;
};

Codec<bool> boolean();
Codec<int64_t> integer(int64_t min, int64_t max = kLargestExactInteger);  // 1e3 is an integer too
Codec<int64_t> seed();
Codec<double> number(Interval interval = {});
Codec<int64_t> bytes();     // "24GiB", "500 MB", or a plain number
Codec<double> duration();   // seconds above 0, written with units: "45s", "3h50m", "1.5d"
Codec<std::string> text();  // not empty
Codec<std::vector<std::string>> paths();  // one path serves for a list
Codec<std::string> object();              // any, held as its text

// One of an enum's names; of `allowed` alone, if given.
template <class Enum>
Codec<Enum> choice(std::vector<Enum> allowed = {}) {
  if (allowed.empty()) {
    for (size_t i = 0; i < enum_names(Enum{}).size(); ++i) allowed.push_back(static_cast<Enum>(i));
  }
  std::vector<std::string_view> names;
  names.reserve(allowed.size());
  for (const Enum value : allowed) names.push_back(name_of(value));
  return {(names.size() > 1 ? "one of " : "") + join(names),
          [allowed](const Json& json) -> std::optional<Enum> {
            for (const Enum value : allowed) {
              if (json.is_string() && json.get<std::string>() == name_of(value)) return value;
            }
            return std::nullopt;
          },
          [](Enum value) { return Json(name_of(value)); }};
}

// One item serves for a list of them.
template <class T>
Codec<std::vector<T>> list_of(const Codec<T>& codec, const std::string& expected) {
  const auto read = [codec](const Json& json) -> std::optional<std::vector<T>> {
    std::vector<T> items;
    for (const Json& item : json.is_array() ? json : Json::array({json})) {
      const std::optional<T> value = codec.read(item);
      if (!value) return std::nullopt;
      items.push_back(*value);
    }
    return items;
  };
  return {expected, read, [](const std::vector<T>& items) { return Json(items); }};
}

// `codec`, or `unset` for an empty optional.
template <class T>
Codec<std::optional<T>> or_else(const Codec<T>& codec, const Json& unset,
                                const std::string& spelled) {
  using Read = std::optional<std::optional<T>>;
  return {codec.expected + ", or " + spelled,
          [codec, unset](const Json& json) {
            if (json == unset) return Read(std::in_place);
            const std::optional<T> value = codec.read(json);
            return value ? Read(value) : Read();
          },
          [codec, unset](const std::optional<T>& value) {
            return value ? codec.write(*value) : unset;
          }};
}

template <class T>
Codec<std::optional<T>> or_auto(const Codec<T>& codec) {
  return or_else(codec, "auto", "auto");
}

template <class T>
Codec<std::optional<T>> or_null(const Codec<T>& codec) {
  return or_else(codec, nullptr, "null");
}

}  // namespace codec

// The settings of a program, bound to the variables that hold them. Bad input is an InputError.
class Fields {
 public:
  struct Field {
    std::string key;  // dotted: "optimizer.lr"
    std::string help;
    std::string expected;
    std::function<bool(const Json&)> read;  // false, if the value is not valid
    std::function<Json()> write;
  };

  // `variable` holds the default, and must outlive this object.
  template <class T>
  void add(std::string key, T& variable, const Codec<T>& codec, std::string help) {
    const auto read = [&variable, codec](const Json& json) {
      std::optional<T> value = codec.read(json);
      if (value) variable = std::move(*value);
      return value.has_value();
    };
    fields_.push_back({std::move(key), std::move(help), codec.expected, read,
                       [&variable, codec] { return codec.write(variable); }});
  }

  // A section that is null, and has its feature off, until it or one of its keys is given.
  void add_optional_section(std::string key, bool& given, std::string help);

  // `hint` may know better than a key's spelling what was meant, and then gives a sentence.
  using Hint = std::function<std::optional<std::string>(const std::string& key)>;
  void explain_unknown_keys(Hint hint) { hint_ = std::move(hint); }

  // Sets the fields that a nested object names. `source` names it in messages.
  void read(const Json& object, const std::string& source);
  // Applies "dotted.key=value", where the value is JSON or a bare string. Returns the key.
  std::string apply_override(const std::string& assignment);

  // Every field, as a nested object that read() accepts.
  Json to_json() const;
  const std::vector<Field>& all() const { return fields_; }

 private:
  const Field* find(const std::string& key) const;
  const Field* optional_section_of(const std::string& key) const;
  bool is_section(const std::string& key) const;
  void set(const std::string& key, const Json& value, const std::string& source);
  [[noreturn]] void refuse_unknown(const std::string& key, const std::string& source) const;

  std::vector<Field> fields_;
  Hint hint_;
};

}  // namespace sluice
