#include "src/checkpoint/manifest.h"

#include <filesystem>

#include "core/fields.h"
#include "src/checkpoint/checksum.h"

namespace sluice::checkpoint {
namespace {

constexpr const char* kFormat = "sluice-checkpoint";
constexpr int64_t kMaxElements = int64_t{1} << 48U;

// The text ends with this, 16 digits that check all that precedes it, and kEnd.
constexpr std::string_view kChecksumKey = ",\"checksum\":\"";
constexpr std::string_view kEnd = "\"}\n";

std::string with_checksum(std::string_view body) {
  return str(body, kChecksumKey, Checksum::to_hex(Checksum::of(std::string(body))), kEnd);
}

class Reader {
 public:
  explicit Reader(const std::string& source) : source_(source) {}

  void require(bool holds, const std::string& what) const {
    if (!holds) throw InputError(source_, " is damaged: ", what);
  }

  const Json& member(const Json& object, const char* key, Json::value_t type) const {
    require(object.is_object() && object.contains(key) && object[key].type() == type,
            str("it lacks a valid \"", key, "\""));
    return object[key];
  }
  std::string text(const Json& object, const char* key) const {
    return member(object, key, Json::value_t::string);
  }
  const Json& list(const Json& object, const char* key) const {
    return member(object, key, Json::value_t::array);
  }
  int64_t count(const Json& value, int64_t most = kMaxElements) const {
    const std::optional<int64_t> result = codec::integer(0, most).read(value);
    require(result.has_value(), "a number is out of range");
    return *result;
  }
  int64_t count_of(const Json& object, const char* key) const {
    return count(member(object, key, Json::value_t::number_unsigned), int64_t{1} << 53U);
  }

  Manifest::File file(const Json& entry) const {
    const std::filesystem::path name = text(entry, "name");
    require(name.is_relative() && name.has_filename() && name == name.lexically_normal() &&
                *name.begin() != ".." && name.string().find('\0') == std::string::npos,
            "it names a file outside the checkpoint");
    return {name, count_of(entry, "bytes"), text(entry, "xxh3")};
  }

  Manifest::Parameter parameter(const Json& entry, int64_t files) const {
    Manifest::Parameter result{text(entry, "unit")};
    int64_t elements = 1;
    for (const Json& size : list(entry, "shape")) {
      elements *=
          result.shape.emplace_back(count(size, kMaxElements / std::max<int64_t>(1, elements)));
    }
    for (const Json& range : list(entry, "ranges")) {
      require(range.is_array() && range.size() == 3, "a range is not three numbers");
      result.ranges.push_back(
          {count(range[0], files - 1), count(range[1]), count(range[2], elements)});
      elements -= result.ranges.back().count;
    }
    require(elements == 0, "a parameter's ranges do not cover it");
    return result;
  }

 private:
  const std::string& source_;
};

}  // namespace

std::string shard_name(const std::string& unit, optim::StatePart part) {
  return str(unit, "/", name_of(part));
}

Manifest Manifest::parse(std::string_view text, const std::string& source) {
  const Reader reader(source);
  const size_t body = text.rfind(kChecksumKey);
  reader.require(body != std::string_view::npos && text == with_checksum(text.substr(0, body)),
                 "its checksum does not match");
  const Json json = parse_json(text, source);
  reader.require(reader.text(json, "format") == kFormat, "it is not a Sluice checkpoint's");
  if (const int64_t version = reader.count_of(json, "version"); version != kVersion) {
    throw NewerFormat(source, " has format version ", version, ", and this Sluice reads up to ",
                      kVersion, ". Upgrade Sluice");
  }

  Manifest manifest{reader.count_of(json, "step"),
                    reader.member(json, "run", Json::value_t::object)};
  for (const Json& entry : reader.list(json, "files")) manifest.files.push_back(reader.file(entry));
  for (const Json& entry : reader.list(json, "parameters")) {
    const Parameter parameter = reader.parameter(entry, std::ssize(manifest.files));
    reader.require(manifest.parameters.emplace(reader.text(entry, "name"), parameter).second,
                   "a parameter is listed twice");
  }
  return manifest;
}

std::string Manifest::to_text() const {
  Json json{{"format", kFormat}, {"version", kVersion},    {"step", step},
            {"run", run},        {"files", Json::array()}, {"parameters", Json::array()}};
  for (const File& file : files) {
    json["files"].push_back({{"name", file.name}, {"bytes", file.bytes}, {"xxh3", file.checksum}});
  }
  for (const auto& [name, parameter] : parameters) {
    Json ranges = Json::array();
    for (const auto& [file, first, count] : parameter.ranges)
      ranges.push_back({file, first, count});
    json["parameters"].push_back(
        {{"name", name}, {"unit", parameter.unit}, {"shape", parameter.shape}, {"ranges", ranges}});
  }
  std::string body = sluice::to_text(json);
  body.pop_back();  // the closing brace
  return with_checksum(body);
}

}  // namespace sluice::checkpoint
