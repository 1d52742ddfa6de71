#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

namespace sluice {

// The last few values that were made, for threads that ask for the same ones in about the same
// order. Thread safe.
template <class Key, class Value>
class Recent {
 public:
  explicit Recent(size_t kept) : kept_(kept) {}

  template <class Make>
  std::shared_ptr<const Value> get(const Key& key, Make make) {
    const std::lock_guard lock(mutex_);
    for (const auto& [known, value] : values_) {
      if (known == key) return value;
    }
    if (values_.size() == kept_) values_.pop_front();
    return values_.emplace_back(key, std::make_shared<const Value>(make())).second;
  }

 private:
  size_t kept_;
  std::mutex mutex_;
  std::deque<std::pair<Key, std::shared_ptr<const Value>>> values_;
};

}  // namespace sluice
