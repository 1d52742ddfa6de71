#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "src/config/deepspeed/account.h"

namespace sluice::config::deepspeed {

// A DeepSpeed file on its way into Sluice's settings. Below, a `key` is the file's and a `setting`
// is Sluice's. Both are dotted, and a key is in today's spelling whichever the file has.
class Translation {
 public:
  Translation(const std::filesystem::path& file, const std::set<std::string>& given,
              Fields& fields);

  // The file

  bool has(const std::string& key) const { return find(key) != nullptr; }
  // Nothing if the key is absent, "auto" or null.
  std::optional<Json> literal(const std::string& key) const;
  template <class T>
  std::optional<T> literal(const std::string& key, const Codec<T>& codec) const {
    const std::optional<Json> json = literal(key);
    if (!json) return std::nullopt;
    if (std::optional<T> value = codec.read(*json)) return value;
    refuse(key, "; expected ", codec.expected);
  }
  bool is_on(const std::string& key) const { return literal(key, codec::boolean()) == true; }
  // `name` if it is a key, and the keys under it.
  std::vector<std::string> keys_in(const std::string& name) const;
  // Those with no verdict yet.
  std::vector<std::string> open_keys() const;

  // The settings

  bool is_given(const std::string& setting) const { return given_.contains(setting); }
  Json value_of(const std::string& setting) const { return field(setting).write(); }

  // Verdicts

  // Sets `setting` because of `key`, unless the user has given it. Returns whether it did.
  bool set(const std::string& key, const std::string& setting, const Json& value);
  // Likewise, to the key's own value; or, if it is absent, to DeepSpeed's default.
  bool copy(const std::string& key, const std::string& setting,
            std::optional<double> if_absent = std::nullopt);
  // Says that `key`, if the file has it, leaves `setting` as it is.
  void leave(const std::string& key, const std::string& setting);
  // Replaces any earlier verdict. An absent key gets none.
  void note(const std::string& key, Verdict verdict, const std::string& reason);
  // Adds to the reason of a key that is used.
  void remark(const std::string& key, const std::string& text);

  // "KEY is VALUE in FILE", and then `rest`.
  template <class... Parts>
  [[noreturn]] void refuse(const std::string& key, const Parts&... rest) const {
    const Account::Line& line = find(key)->line;
    throw InputError(line.key, " is ", line.value, " in ", file_, rest...);
  }

  // For suggestions: every key that has been looked for.
  const std::set<std::string>& known_keys() const { return asked_; }
  Account account() const;

 private:
  struct Entry {
    std::string key;
    std::optional<Json> value;  // nothing for one of DeepSpeed's defaults
    Account::Line line;
  };

  void add(const std::string& spelled, const Json& value);
  const Entry* find(const std::string& key) const;
  Account::Line* line_of(const std::string& key);
  const Fields::Field& field(const std::string& setting) const;

  std::string file_;
  const std::set<std::string>& given_;
  Fields& fields_;
  std::vector<Entry> entries_;  // in the file's order
  std::set<std::string> taken_;
  mutable std::set<std::string> asked_;
};

}  // namespace sluice::config::deepspeed
