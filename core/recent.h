#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace sluice {

// The last few values that were made, for threads that ask for the same ones in about the same
// order. Thread safe.
template <class Key, class Value>
class Recent {
 public:
  using Share = std::function<double(const Value&)>;

  // A value takes one of the `places`, unless `share` says that it takes less.
  explicit Recent(
      size_t places, Share share = [](const Value& /*value*/) { return 1.0; })
      : free_(static_cast<double>(places)), share_(std::move(share)) {}

  template <class Make>
  std::shared_ptr<const Value> get(const Key& key, Make make) {
    const std::lock_guard lock(mutex_);
    for (const auto& [known, value] : values_) {
      if (known == key) return value;
    }
    for (; free_ < 1 && !values_.empty(); values_.pop_front())
      free_ += share_(*values_.front().second);
    const auto& value = values_.emplace_back(key, std::make_shared<const Value>(make())).second;
    free_ -= share_(*value);
    return value;
  }

 private:
  double free_;  // places
  Share share_;
  std::mutex mutex_;
  std::deque<std::pair<Key, std::shared_ptr<const Value>>> values_;
};

}  // namespace sluice
