#include "src/nn/key_value_cache.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "sluice/core/error.h"

namespace sluice::nn {

KeyValueCache::KeyValueCache(int64_t pages) : users_(pages + 1), free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), kSparePage + 1);
}

int64_t KeyValueCache::pages_lacking(std::span<const int32_t> list, int64_t tokens) {
  return std::max<int64_t>(ceil_div(tokens, kPageTokens) - std::ssize(list), 0);
}

void KeyValueCache::grow(PageList& list, int64_t tokens) {
  check(pages_lacking(list, tokens) <= free_pages(), "the cache has too few pages");
  while (pages_lacking(list, tokens) > 0) {
    ++users_[list.emplace_back(free_.back())];
    free_.pop_back();
  }
}

KeyValueCache::PageList KeyValueCache::share(std::span<const int32_t> pages) {
  for (const int32_t page : pages) ++users_[page];
  return {pages.begin(), pages.end()};
}

void KeyValueCache::release(PageList& list) {
  for (const int32_t page : std::exchange(list, {})) {
    if (--users_[page] == 0) free_.push_back(page);
  }
}

kernels::Heads KeyValueCache::add(const std::string& layer, const kernels::Heads& heads,
                                  const at::Tensor& places) {
  at::Tensor& both = layers_[layer];
  if (!both.defined()) {
    both =
        heads.keys.new_empty({2, tokens() + kPageTokens, heads.keys.size(1), heads.keys.size(2)});
  }
  kernels::store_in_cache(both, heads, places);
  return {heads.queries, both[0], both[1]};
}

}  // namespace sluice::nn
