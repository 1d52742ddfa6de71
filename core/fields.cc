#include "core/fields.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <string_view>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"

namespace sluice {
namespace {

template <class T>
Json write_plain(const T& value) {
  return value;
}

bool is_under(const std::string& key, const std::string& section) {
  return key.starts_with(section + ".");
}

std::string excerpt(const Json& value) {
  const std::string text = to_text(value);
  return text.size() > 80 ? text.substr(0, 77) + "..." : text;
}

constexpr std::string_view kUnits = "dhms";
constexpr std::array kUnitSeconds{86400.0, 3600.0, 60.0, 1.0};

std::optional<double> read_duration(const Json& json) {
  if (!json.is_string()) return std::nullopt;
  std::string text = json.get<std::string>();
  std::erase(text, ' ');
  double seconds = 0;
  const char* end = text.data() + text.size();
  for (const char* at = text.data(); at != end; ++at) {
    double count = 0;
    const auto [after, problem] = std::from_chars(at, end, count, std::chars_format::fixed);
    if (problem != std::errc{} || count < 0 || after == end) return std::nullopt;
    const size_t unit = kUnits.find(*(at = after));
    if (unit == std::string_view::npos) return std::nullopt;
    seconds += count * kUnitSeconds.at(unit);
  }
  constexpr double kLongest = 1e9;
  return seconds > 0 && seconds <= kLongest ? std::optional(seconds) : std::nullopt;
}

// In the largest unit that divides it.
Json write_duration(double seconds) {
  size_t unit = 0;
  while (unit + 1 < kUnits.size() && std::fmod(seconds, kUnitSeconds.at(unit)) != 0) ++unit;
  std::array<char, 400> digits{};  // any double fits
  char* end = std::to_chars(digits.begin(), digits.end(), seconds / kUnitSeconds.at(unit),
                            std::chars_format::fixed)
                  .ptr;
  return std::string(digits.begin(), end) + kUnits[unit];
}

}  // namespace

namespace codec {

Codec<bool> boolean() {
  const auto read = [](const Json& json) {
    return json.is_boolean() ? std::optional(json.get<bool>()) : std::nullopt;
  };
  return {"true or false", read, write_plain<bool>};
}

Codec<int64_t> integer(int64_t min, int64_t max) {
  const auto read = [min, max](const Json& json) -> std::optional<int64_t> {
    if (!json.is_number()) return std::nullopt;
    const auto value = json.get<long double>();  // holds every 64-bit integer
    if (value != std::floor(value) || value < min || value > max) return std::nullopt;
    return static_cast<int64_t>(value);
  };
  const bool bounded = max != kLargestExactInteger;
  return {str("a whole number from ", min, bounded ? " to " + format_count(max) : " up"), read,
          write_plain<int64_t>};
}

Codec<int64_t> seed() { return integer(0, std::numeric_limits<int64_t>::max()); }

Codec<double> number(Interval interval) {
  const auto read = [interval](const Json& json) -> std::optional<double> {
    if (!json.is_number()) return std::nullopt;
    const auto value = json.get<double>();
    if (interval.excludes_min ? value <= interval.min : value < interval.min) return std::nullopt;
    if (interval.excludes_max ? value >= interval.max : value > interval.max) return std::nullopt;
    return value;
  };
  std::string expected = str("a number ", interval.excludes_min ? "above " : "from ", interval.min);
  if (interval.max < Interval{}.max) {
    expected += str(interval.excludes_max ? " to below " : " to ", interval.max);
  } else if (!interval.excludes_min) {
    expected += " up";
  }
  return {expected, read, write_plain<double>};
}

Codec<int64_t> bytes() {
  const auto read = [](const Json& json) -> std::optional<int64_t> {
    if (!json.is_string()) return integer(0).read(json);
    std::istringstream words(json.get<std::string>());
    double count = 0;
    std::string unit;
    std::string excess;
    if (!(words >> count >> unit) || words >> excess) return std::nullopt;
    std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::toupper(c); });
    const size_t prefix = std::string_view("KMGT").find(unit[0]);
    if (prefix != std::string_view::npos) {
      const std::string rest = unit.substr(1);  // a bare "G" is binary, as for Slurm and Docker
      if (!rest.empty() && rest != "IB" && rest != "B") return std::nullopt;
      count *= std::pow(rest == "B" ? 1000 : 1024, prefix + 1);
    } else if (unit != "B") {
      return std::nullopt;
    }
    return integer(0).read(std::floor(count));
  };
  const auto write = [](int64_t count) {
    if (count % kMiB != 0) return Json(count);
    return Json(count % kGiB == 0 ? str(count / kGiB, "GiB") : str(count / kMiB, "MiB"));
  };
  return {"a size such as \"24GiB\"", read, write};
}

Codec<double> duration() { return {"a time such as \"3h50m\"", read_duration, write_duration}; }

Codec<std::string> text() {
  const auto read = [](const Json& json) -> std::optional<std::string> {
    if (!json.is_string() || json.get_ref<const std::string&>().empty()) return std::nullopt;
    return json.get<std::string>();
  };
  return {"a string", read, write_plain<std::string>};
}

Codec<std::vector<std::string>> paths() {
  using Paths = std::vector<std::string>;
  const auto read = [](const Json& json) -> std::optional<Paths> {
    Paths list;
    if (json.is_null()) return list;
    for (const Json& item : json.is_array() ? json : Json::array({json})) {
      const std::optional<std::string> path = text().read(item);
      if (!path) return std::nullopt;
      list.push_back(*path);
    }
    return list;
  };
  return {"a path or a list of paths", read, write_plain<Paths>};
}

Codec<std::string> object() {
  const auto read = [](const Json& json) {
    return json.is_object() ? std::optional(to_text(json)) : std::nullopt;
  };
  return {"an object", read, [](const std::string& content) { return Json::parse(content); }};
}

}  // namespace codec

void Fields::add_optional_section(std::string key, bool& given, std::string help) {
  const auto read = [](const Json& json) {
    return json.is_null() || json.is_object() ? std::optional(json.is_object()) : std::nullopt;
  };
  const auto write = [](bool on) { return on ? Json::object() : Json(); };
  add(std::move(key), given, Codec<bool>{"an object of settings, or null", read, write},
      std::move(help));
}

void Fields::read(const Json& object, const std::string& source) {
  for (const auto& [key, value] : object.items()) set(key, value, source);
}

std::string Fields::apply_override(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0) {
    throw InputError("the argument \"", assignment, "\" is not an override; expected key=value, ",
                     "such as optimizer.lr=3e-4");
  }
  std::string key = assignment.substr(0, equals);
  const std::string text = assignment.substr(equals + 1);
  const std::string source = "the command line";

  // The field's type decides: in `output=2024` the value is a folder's name, not a number.
  const Json value = Json::accept(text) ? parse_json(text, source) : Json(text);
  const Field* field = find(key);
  const bool as_text =
      field != nullptr && !value.is_string() && !field->read(value) && field->read(text);
  set(key, as_text ? Json(text) : value, source);
  return key;
}

Json Fields::to_json() const {
  Json object = Json::object();
  for (const Field& field : fields_) {
    const Field* section = optional_section_of(field.key);
    if (section != nullptr && section->write().is_null()) continue;
    std::string pointer = "/" + field.key;
    std::ranges::replace(pointer, '.', '/');
    object[Json::json_pointer(pointer)] = field.write();
  }
  return object;
}

const Fields::Field* Fields::find(const std::string& key) const {
  const auto field = std::ranges::find(fields_, key, &Field::key);
  return field == fields_.end() ? nullptr : &*field;
}

const Fields::Field* Fields::optional_section_of(const std::string& key) const {
  const size_t dot = key.rfind('.');
  return dot == std::string::npos ? nullptr : find(key.substr(0, dot));
}

bool Fields::is_section(const std::string& key) const {
  return std::ranges::any_of(fields_, [&](const Field& field) { return is_under(field.key, key); });
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as sections nest
void Fields::set(const std::string& key, const Json& value, const std::string& source) {
  if (const Field* field = find(key)) {
    if (!field->read(value)) {
      const bool is_huge = value.is_number_integer() && value > kLargestExactInteger;
      throw InputError(key, " is ", excerpt(value), " in ", source,
                       is_huge ? ", which is too large" : "", "; expected ", field->expected);
    }
    if (const Field* section = optional_section_of(key)) section->read(Json::object());
    if (value.is_null() || !is_section(key)) return;
  }
  // A member of a field that holds an object, as in data.columns.text=body.
  for (const Field& field : fields_) {
    if (!is_under(key, field.key) || is_section(field.key) || !field.write().is_object()) continue;
    Json object = field.write();
    object[key.substr(field.key.size() + 1)] = value;
    set(field.key, object, source);
    return;
  }
  if (is_section(key)) {
    if (!value.is_object()) {
      throw InputError(key, " is ", excerpt(value), " in ", source,
                       "; expected an object of settings");
    }
    for (const auto& [name, member] : value.items()) set(str(key, ".", name), member, source);
    return;
  }
  refuse_unknown(key, source);
}

void Fields::refuse_unknown(const std::string& key, const std::string& source) const {
  const auto last_part = [](const std::string& dotted) {
    return dotted.substr(dotted.rfind('.') + 1);
  };
  std::vector<std::string> known;
  std::optional<std::string> misplaced;  // the right name in the wrong section
  for (const Field& field : fields_) {
    known.push_back(field.key);
    known.push_back(field.key.substr(0, field.key.find('.')));
    if (!misplaced && last_part(field.key) == last_part(key)) misplaced = field.key;
  }
  std::optional<std::string> guess = nearest(key.substr(0, 200), known);
  if (misplaced && (!guess || last_part(*guess) != last_part(key))) guess = misplaced;
  const std::string by_spelling =
      guess ? str("Did you mean ", *guess, "?") : "`sluice keys` lists them all";
  throw InputError("unknown key ", excerpt(key), " in ", source, ". ",
                   (hint_ ? hint_(key) : std::nullopt).value_or(by_spelling));
}

}  // namespace sluice
