// Sequence parallelism, after DeepSpeed-Ulysses. The ranks of a group each hold an equal part of a
// micro-batch's tokens. Only attention looks across tokens, so around it they trade: each gets all
// the tokens of a part of the heads.
#pragma once

#include <functional>
#include <utility>

#include <ATen/core/Tensor.h>

namespace sluice::nn {

// All members must make the same calls, in the same order.
class SequenceGroup {
 public:
  // Slice m of the result is this member's slice of member m's tensor, which is contiguous.
  using AllToAll = std::function<at::Tensor(const at::Tensor&)>;

  SequenceGroup(int member, int size, AllToAll all_to_all)
      : member_(member), size_(size), all_to_all_(std::move(all_to_all)) {}

  int member() const { return member_; }
  int size() const { return size_; }

  // From [own tokens, heads, head_dim] to [all tokens, own heads, head_dim], and back.
  at::Tensor to_heads(const at::Tensor& own_tokens) const {
    const at::Tensor by_member = own_tokens.unflatten(1, {size_, -1}).transpose(0, 1);
    return all_to_all_(by_member.contiguous()).flatten(0, 1);
  }
  at::Tensor to_tokens(const at::Tensor& own_heads) const {
    const at::Tensor by_member = all_to_all_(own_heads.contiguous()).unflatten(0, {size_, -1});
    return by_member.transpose(0, 1).flatten(1, 2).contiguous();
  }
  // Every member's vector, end to end.
  at::Tensor join(const at::Tensor& own) const { return all_to_all_(own.repeat({size_})); }

 private:
  int member_;
  int size_;
  AllToAll all_to_all_;
};

}  // namespace sluice::nn
