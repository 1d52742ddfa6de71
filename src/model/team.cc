#include "src/model/team.h"

namespace sluice {

at::Tensor Team::to_heads(const at::Tensor& own_tokens) const {
  const at::Tensor by_member = own_tokens.unflatten(1, {size_, -1}).transpose(0, 1);
  return all_to_all_(by_member.contiguous()).flatten(0, 1);
}

at::Tensor Team::to_tokens(const at::Tensor& own_heads) const {
  const at::Tensor by_member = all_to_all_(own_heads.contiguous()).unflatten(0, {size_, -1});
  return by_member.transpose(0, 1).flatten(1, 2).contiguous();
}

at::Tensor Team::join(const at::Tensor& own) const { return all_to_all_(own.repeat({size_})); }

}  // namespace sluice
