#include "src/model/block.h"

#include "src/kernels/tensor.h"

namespace sluice {
namespace {

at::Tensor view_of(const BlockCall& call, std::span<const Buffer> units, ParameterId id) {
  const Parameter& parameter = call.layout.at(id);
  return tensor_over(units[id.unit].slice(parameter.offset, parameter.elements()), parameter.shape,
                     call.batch.tokens.device());
}

}  // namespace

at::Tensor BlockCall::weight(ParameterId id) const { return view_of(*this, weights, id); }

at::Tensor BlockCall::gradient(ParameterId id) const { return view_of(*this, gradients, id); }

}  // namespace sluice
