// Typed access to a model's config.json.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice::formats {

// A missing or null key has no value. A value of the wrong kind is an InputError.
class ModelConfig {
 public:
  ModelConfig(Json object, std::string source)
      : object_(std::move(object)), source_(std::move(source)) {}

  const Json& object() const { return object_; }
  const std::string& source() const { return source_; }
  bool mentions(const std::string& key) const { return object_.contains(key); }
  Json raw(const std::string& key) const { return mentions(key) ? object_.at(key) : Json(); }

  template <class T>
  std::optional<T> find(const std::string& key, const Codec<T>& codec) const {
    const Json value = raw(key);
    if (value.is_null()) return std::nullopt;
    std::optional<T> result = codec.read(value);
    if (!result) refuse(key, " is ", to_text(value), "; expected ", codec.expected);
    return result;
  }

  template <class T>
  T need(const std::string& key, const Codec<T>& codec) const {
    const std::optional<T> value = find(key, codec);
    if (!value) refuse(key, " is missing; expected ", codec.expected);
    return *value;
  }

  bool flag(const std::string& key, bool usual = false) const {
    return find(key, codec::boolean()).value_or(usual);
  }

  // With these values for the keys that it does not mention. One that it sets to null stays so.
  ModelConfig with_defaults(Json defaults) const {
    defaults.update(object_);
    return {std::move(defaults), source_};
  }
  // With these values, whatever it says.
  ModelConfig with(const Json& values) const {
    Json object = object_;
    object.update(values);
    return {std::move(object), source_};
  }

  // The object under `key`; an empty one if there is none.
  ModelConfig section(const std::string& key) const {
    const Json value = raw(key);
    if (!value.is_null() && !value.is_object()) {
      refuse(key, " is ", to_text(value), "; expected an object");
    }
    return {value.is_null() ? Json::object() : value, str(source_, ", in ", key)};
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    throw InputError(source_, ": ", why...);
  }

 private:
  Json object_;
  std::string source_;
};

}  // namespace sluice::formats
