#include "src/config/config_file.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/numeric.h"
#include "src/config/config.h"

namespace sluice::config {
namespace {

constexpr int64_t kMaxYamlBytes = kMiB;
constexpr size_t kMaxYamlDepth = 32;
// Aliases of aliases grow exponentially, so what they copy is counted.
constexpr size_t kMaxCopiedBytes = kMiB;

// They come with text that is copied from a web page, and look like any other.
bool has_no_break_space(std::string_view text) {
  return text.find("\u00A0") != std::string_view::npos;
}
constexpr const char* kNoBreakRemedy = "Replace the file's no-break spaces by plain ones";

std::string in_lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

template <class Number>
std::optional<Number> whole_text_as(std::string_view text) {
  Number number{};
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), number);
  return problem == std::errc{} && end == text.end() ? std::optional(number) : std::nullopt;
}

// YAML 1.2, in which 2e-5 is a number, and what users of PyYAML write too: yes, off and 10_000.
Json value_of_bare(const std::string& text) {
  const std::string word = in_lower_case(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  std::string digits = text.substr(text.starts_with('+') ? 1 : 0);
  if (!digits.starts_with('_')) std::erase(digits, '_');
  if (const auto whole = whole_text_as<int64_t>(digits)) return *whole;
  const auto real = whole_text_as<double>(digits);
  return real && std::isfinite(*real) ? Json(*real) : Json(text);
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than kMaxYamlDepth
size_t depth_of(const Json& value) {
  if (!value.is_structured()) return 0;
  size_t depth = 0;
  for (const Json& member : value) depth = std::max(depth, depth_of(member));
  return depth + 1;
}

template <class... Parts>
[[noreturn]] void refuse_line(const std::string& source, int index, const Parts&... parts) {
  throw InputError("line ", std::to_string(index + 1), " of ", source, " ", parts...);
}

// Takes the parser's events, because yaml-cpp's own tree accepts repeated keys and cycles, and its
// LoadAll() never returns from a stray comma.
class JsonBuilder final : public YAML::EventHandler {
 public:
  JsonBuilder(std::string source, Fields fields)
      : source_(std::move(source)), fields_(std::move(fields)) {}

  Json take() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override { anchors_.clear(); }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(mark, anchor, {}); }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse(mark, "has an alias within its own anchor. Remove it");
    copied_bytes_ += to_text(found->second).size();
    if (copied_bytes_ > kMaxCopiedBytes) refuse(mark, "takes its aliases past 1 MiB. Use fewer");
    require_room(mark, depth_of(found->second));
    add(mark, YAML::NullAnchor, found->second);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    require_no_tag(mark, tag);
    if (valid_utf8(text) != text) refuse(mark, "is not UTF-8. Save the file as UTF-8");
    add(mark, anchor, tag == "?" && !expects_key() ? as_its_key_takes(text) : Json(text));
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(mark, tag, anchor, Json::array());
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(mark, tag, anchor, Json::object());
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Collection {
    YAML::Mark mark;
    YAML::anchor_t anchor;
    Json value;
    std::optional<std::string> key;  // whose value comes next
  };

  template <class... Parts>
  [[noreturn]] void refuse(const YAML::Mark& mark, const Parts&... parts) const {
    refuse_line(source_, mark.line, parts...);
  }

  // The parser tags what is bare with "?", and what is quoted with "!".
  void require_no_tag(const YAML::Mark& mark, const std::string& tag) const {
    if (tag == "?" || tag == "!" || tag == "tag:yaml.org,2002:str") return;
    refuse(mark, "has the tag ", to_text(tag), ". Remove it, or put the value in quotes");
  }

  void require_room(const YAML::Mark& mark, size_t depth) const {
    if (open_.size() + depth <= kMaxYamlDepth) return;
    refuse(mark, "nests more than ", kMaxYamlDepth, " deep. Check its brackets");
  }

  bool expects_key() const {
    return !open_.empty() && open_.back().value.is_object() && !open_.back().key;
  }

  Json as_its_key_takes(const std::string& text) const {
    Json value = value_of_bare(text);
    const std::string word = in_lower_case(text);
    if (value.is_string() || word == "true" || word == "false") return value;
    std::string key;
    for (const Collection& outer : open_) {
      if (outer.key && outer.key != "<<") key += (key.empty() ? "" : ".") + *outer.key;
    }
    const auto field = std::ranges::find(fields_.all(), key, &Fields::Field::key);
    const bool is_text = field != fields_.all().end() && !field->read(value) && field->read(text);
    return is_text ? Json(text) : value;
  }

  void open(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor, Json empty) {
    require_no_tag(mark, tag);
    require_room(mark, 1);
    open_.push_back({mark, anchor, std::move(empty), std::nullopt});
  }

  void close() {
    Collection done = std::move(open_.back());
    open_.pop_back();
    if (done.value.contains("<<")) merge(done.mark, done.value);
    add(done.mark, done.anchor, std::move(done.value));
  }

  // The map's own keys win, and then those of the first map that is merged.
  void merge(const YAML::Mark& mark, Json& map) const {
    const Json merged = std::move(map["<<"]);
    map.erase("<<");
    for (const Json& other : merged.is_array() ? merged : Json::array({merged})) {
      if (!other.is_object()) refuse(mark, "merges what is not a map. Write <<: *ANCHOR");
      for (const auto& [key, value] : other.items()) map.emplace(key, Json(value));
    }
  }

  void add(const YAML::Mark& mark, YAML::anchor_t anchor, Json value) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) {
      if (value.is_null()) return;  // as after a last ---
      if (!root_.is_null()) refuse(mark, "begins a second document. A config is one: join them");
      root_ = std::move(value);
      return;
    }
    Collection& parent = open_.back();
    if (parent.value.is_array()) {
      parent.value.push_back(std::move(value));
    } else if (parent.key) {
      parent.value[*std::exchange(parent.key, std::nullopt)] = std::move(value);
    } else if (!value.is_string()) {
      refuse(mark, "has a key that is not a name. If text begins with {, put it in quotes");
    } else if (has_no_break_space(value.get<std::string>())) {
      refuse(mark, "has a no-break space in a key. ", kNoBreakRemedy);
    } else if (parent.value.contains(value.get<std::string>())) {
      refuse(mark, "repeats the key ", to_text(value), ". Keep one of them");
    } else {
      parent.key = value.get<std::string>();
    }
  }

  std::string source_;
  Fields fields_;
  Json root_;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, Json> anchors_;
  size_t copied_bytes_ = 0;
};

// The text as yaml-cpp reads it right: it would misread a tab in an indent, and a lone CR.
std::string checked_lines(std::string_view text, const std::string& source) {
  if (text.find('\0') != std::string_view::npos) {
    throw InputError(source, " is UTF-16, or is not text. Save it as UTF-8");
  }
  std::string lines;
  for (int index = 0; !text.empty(); ++index) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    const size_t first = line.find_first_not_of(" \t");
    if (line.starts_with('\t') && first != std::string_view::npos && line[first] != '#') {
      refuse_line(source, index, "is indented with a tab, which YAML forbids. Use spaces");
    }
    lines.append(line).push_back('\n');
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
  }
  return lines + "#";  // it overlooks a quote that is left open, if the text ends with a newline
}

const char* remedy_for(const std::string& problem, std::string_view text) {
  if (text.starts_with("```")) return "Remove the lines of backticks around it";
  if (problem == YAML::ErrorMsg::EOF_IN_SCALAR) return "Close the quote that is left open";
  if (problem == YAML::ErrorMsg::END_OF_SEQ_FLOW || problem == YAML::ErrorMsg::END_OF_MAP_FLOW) {
    return "Close the bracket that is left open, or put text that has brackets in quotes";
  }
  if (problem.starts_with(YAML::ErrorMsg::INVALID_ESCAPE)) return "Use single quotes there";
  if (problem.starts_with(YAML::ErrorMsg::UNKNOWN_ANCHOR)) return "Put a pattern with * in quotes";
  if (has_no_break_space(text)) return kNoBreakRemedy;
  return "Line the keys of a section up with spaces, and put a value that has \": \" in quotes";
}

}  // namespace

Json parse_yaml_config(std::string_view text, const std::string& source) {
  std::istringstream stream(checked_lines(text, source));
  Config scratch;  // trying a value on a field sets it
  JsonBuilder builder(source, scratch.fields());
  try {
    YAML::Parser parser(stream);
    parser.HandleNextDocument(builder);
    parser.HandleNextDocument(builder);
    if (parser) throw InputError(source, " goes on after its settings. Remove the --- or comma");
  } catch (const YAML::Exception& problem) {
    refuse_line(source, problem.mark.line, "is not valid YAML: ", to_text(problem.msg), ". ",
                remedy_for(problem.msg, text));
  }
  Json config = builder.take();
  if (!config.is_object()) {
    throw InputError(source, " holds no settings; expected lines such as \"output: runs/first\", ",
                     "with a space after the colon");
  }
  if (config.contains("lora") && config["lora"].is_null()) {
    throw InputError(source, " has a lora section with nothing in it. Write \"lora: {}\" to train ",
                     "adapters with the defaults, or remove the line to train all weights");
  }
  return config;
}

Json read_config_file(const std::filesystem::path& path) {
  const std::string extension = in_lower_case(path.extension());
  if (extension != ".yaml" && extension != ".yml") return read_json_object(path);
  return parse_yaml_config(read_file(path, kMaxYamlBytes), str(path));
}

}  // namespace sluice::config
