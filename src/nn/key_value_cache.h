#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "src/kernels/attention.h"

namespace sluice::nn {

// The keys and values of the sequences that are being generated, in pages of kPageTokens.
//
// A sequence has a list of pages, which it adds to as it grows. Sequences that begin alike may
// share full pages, since those are never written again.
class KeyValueCache {
 public:
  using PageList = std::vector<int32_t>;
  // No sequence has it. Rows that only fill up a batch read and write there.
  static constexpr int32_t kSparePage = 0;

  explicit KeyValueCache(int64_t pages);

  int64_t tokens() const { return (std::ssize(users_) - 1) * kPageTokens; }
  int64_t free_pages() const { return std::ssize(free_); }
  // How many more a list needs, to hold so many tokens.
  static int64_t pages_lacking(std::span<const int32_t> list, int64_t tokens);

  // Adds those, which must be free.
  void grow(PageList& list, int64_t tokens);
  PageList share(std::span<const int32_t> pages);
  void release(PageList& list);

  // Stores the keys and values at `places`, and returns the queries with all that the layer has.
  kernels::Heads add(const std::string& layer, const kernels::Heads& heads,
                     const at::Tensor& places);

 private:
  std::vector<int32_t> users_;  // by page
  std::vector<int32_t> free_;
  std::map<std::string, at::Tensor> layers_;  // made on first use
};

}  // namespace sluice::nn
