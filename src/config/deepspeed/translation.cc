#include "src/config/deepspeed/translation.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

namespace sluice::config::deepspeed {
namespace {

constexpr size_t kMaxKeys = 1000;

// Ratel's names for blocks, DeepSpeed's old ones, and a nesting from transformers' guide.
constexpr auto kAliases = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"zero_config.", "zero_optimization."},
    {"aio_config.", "aio."},
    {"zero_optimization.aio.", "aio."},
    {"bfloat16.", "bf16."},
});

// A plain value in place of one of these would otherwise pass as an unknown key.
constexpr auto kBlocks = std::to_array<std::string_view>(
    {"fp16", "bf16", "optimizer", "optimizer.params", "scheduler", "scheduler.params", "aio",
     "zero_optimization.offload_optimizer", "zero_optimization.offload_param",
     "zero_optimization.offload_act"});

std::string respell(std::string key) {
  for (const auto& [alias, name] : kAliases) {
    if (key.starts_with(alias)) key.replace(0, alias.size(), name);
  }
  return key;
}

// On one short line, with no control characters.
std::string printable(const Json& value) {
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() > 200 ? text.substr(0, 197) + "..." : text;
}

// As on the command line.
std::string as_override(const std::string& setting, const Json& value) {
  return setting + "=" + (value.is_string() ? value.get<std::string>() : to_text(value));
}

}  // namespace

Translation::Translation(const std::filesystem::path& file, const std::set<std::string>& given,
                         Fields& fields)
    : file_(file), given_(given), fields_(fields) {
  const Json content = read_json_object(file);
  for (const auto& [name, value] : content.items()) add(name, value);
  for (const std::string_view name : kBlocks) {
    const std::string block(name);
    if (literal(block)) refuse(block, "; expected an object of settings");
    note(block, Verdict::kUnset, "Sluice's settings stand");
  }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the file nests
void Translation::add(const std::string& spelled, const Json& value) {
  if (value.is_object()) {
    for (const auto& [name, member] : value.items()) add(str(spelled, ".", name), member);
    return;
  }
  const std::string key = respell(spelled);
  const std::string quoted = printable(spelled);
  const Account::Line line{quoted.substr(1, quoted.size() - 2), printable(value)};
  if (const auto twin = std::ranges::find(entries_, key, &Entry::key); twin != entries_.end()) {
    throw InputError(twin->line.key, " and ", line.key, " in ", file_,
                     " are the same setting. Keep one of them");
  }
  if (entries_.size() == kMaxKeys) {
    throw InputError(file_, " has over ", kMaxKeys, " keys. Check that it is a DeepSpeed config");
  }
  entries_.push_back({key, std::make_optional<Json>(value), line});
}

std::optional<Json> Translation::literal(const std::string& key) const {
  const Entry* entry = find(key);
  if (entry == nullptr || entry->value->is_null() || *entry->value == "auto") return std::nullopt;
  return entry->value;
}

std::vector<std::string> Translation::keys_in(const std::string& name) const {
  asked_.insert(name);
  std::vector<std::string> keys;
  for (const Entry& entry : entries_) {
    const bool inside = entry.key == name || entry.key.starts_with(name + ".");
    if (inside && entry.value) keys.push_back(entry.key);
  }
  return keys;
}

std::vector<std::string> Translation::open_keys() const {
  std::vector<std::string> keys;
  for (const Entry& entry : entries_) {
    if (entry.line.reason.empty()) keys.push_back(entry.key);
  }
  return keys;
}

bool Translation::set(const std::string& key, const std::string& setting, const Json& value) {
  if (line_of(key) == nullptr) entries_.push_back({key, std::nullopt, {key}});
  Account::Line& line = *line_of(key);
  const Fields::Field& target = field(setting);
  if (is_given(setting)) {
    if (line.verdict == Verdict::kUsed) return false;
    line.verdict = Verdict::kOverridden;
    line.reason = as_override(setting, target.write());
    return false;
  }
  if (!target.read(value)) {
    throw InputError(line.key, " in ", file_, " makes ", setting, " ", printable(value),
                     "; expected ", target.expected);
  }
  line.reason = (line.verdict == Verdict::kUsed ? line.reason + ", " : "") +
                as_override(setting, target.write());
  line.verdict = Verdict::kUsed;
  taken_.insert(setting);
  return true;
}

bool Translation::copy(const std::string& key, const std::string& setting,
                       std::optional<double> if_absent) {
  if (const std::optional<Json> value = literal(key)) return set(key, setting, *value);
  leave(key, setting);
  if (has(key) || !if_absent || is_given(setting)) return false;
  set(key, setting, *if_absent);
  remark(key, "as in DeepSpeed");
  return true;
}

void Translation::leave(const std::string& key, const std::string& setting) {
  note(key, Verdict::kUnset, as_override(setting, value_of(setting)) + " stands");
}

void Translation::note(const std::string& key, Verdict verdict, const std::string& reason) {
  if (Account::Line* line = line_of(key)) {
    line->verdict = verdict;
    line->reason = reason;
  }
}

void Translation::remark(const std::string& key, const std::string& text) {
  Account::Line* line = line_of(key);
  if (line != nullptr && line->verdict == Verdict::kUsed) line->reason += ", " + text;
}

Account Translation::account() const {
  Account account{.file = file_, .settings = taken_};
  for (const Entry& entry : entries_) account.lines.push_back(entry.line);
  return account;
}

const Translation::Entry* Translation::find(const std::string& key) const {
  asked_.insert(key);
  const auto entry = std::ranges::find(entries_, key, &Entry::key);
  return entry != entries_.end() && entry->value ? &*entry : nullptr;
}

Account::Line* Translation::line_of(const std::string& key) {
  asked_.insert(key);
  const auto entry = std::ranges::find(entries_, key, &Entry::key);
  return entry != entries_.end() ? &entry->line : nullptr;
}

const Fields::Field& Translation::field(const std::string& setting) const {
  const auto found = std::ranges::find(fields_.all(), setting, &Fields::Field::key);
  check(found != fields_.all().end(), "there is no setting ", setting);
  return *found;
}

}  // namespace sluice::config::deepspeed
