#include "src/model/token_rows.h"

#include "sluice/core/error.h"
#include "src/kernels/fused.h"
#include "src/kernels/tensor.h"

namespace sluice {

std::shared_ptr<TokenRows> TokenRows::add_to(const UnitBuilder& builder, ParameterId matrix) {
  const LoraConfig& lora = builder.lora;
  if (!lora.enabled || !lora.tokens || lora.tokens->empty()) return nullptr;
  const NamedTensor frozen = builder.layout.at(matrix).tensors.at(0);
  if (lora.tokens->back() >= frozen.shape[0]) {
    throw InputError("lora.train_tokens has ", lora.tokens->back(), "; expected ids below the ",
                     "model's vocabulary of ", frozen.shape[0]);
  }
  auto rows = std::make_shared<TokenRows>();
  rows->ids_ = *lora.tokens;
  const std::string module = frozen.name.substr(0, frozen.name.rfind(".weight"));
  rows->rows_ = builder.layout.add_parameter(
      builder.layout.add_unit(builder.layout.units[matrix.unit].name + " tokens", builder.trained),
      {{str(kAdapterPrefix, module, kAdapterTokenRows),
        {std::ssize(rows->ids_), frozen.shape[1]}}});
  return rows;
}

// Products with a one-hot matrix are exact, and unlike a scatter they add in a fixed order.
void TokenRows::replace_embeddings(const BlockCall& call, const at::Tensor& hidden) const {
  const at::Tensor same = matches(call);
  hidden.masked_fill_(same.any(1, /*keepdim=*/true), 0)
      .addmm_(same.to(hidden.scalar_type()), call.weight(rows_));
}

void TokenRows::embeddings_backward(const BlockCall& call, const at::Tensor& grad_output) const {
  kernels::add_product(call.gradient(rows_), matches(call).to(grad_output.scalar_type()).t(),
                       grad_output);
}

void TokenRows::replace_logits(const BlockCall& call, const at::Tensor& hidden,
                               const at::Tensor& logits) const {
  logits.index_copy_(1, ids_on(logits.device()), hidden.mm(call.weight(rows_).t()));
}

at::Tensor TokenRows::logits_backward(const BlockCall& call, const at::Tensor& hidden,
                                      const at::Tensor& grad_logits) const {
  const at::Tensor& ids = ids_on(hidden.device());
  const at::Tensor grad = grad_logits.index_select(1, ids);
  grad_logits.index_fill_(1, ids, 0);
  kernels::add_product(call.gradient(rows_), grad.t(), hidden);
  return grad.mm(call.weight(rows_));
}

const at::Tensor& TokenRows::ids_on(at::Device device) const {
  if (!ids_on_device_.defined()) ids_on_device_ = upload(ids_, device);
  return ids_on_device_;
}

at::Tensor TokenRows::matches(const BlockCall& call) const {
  const at::Tensor& tokens = call.batch.tokens;
  return tokens.unsqueeze(1).eq(ids_on(tokens.device()));
}

}  // namespace sluice
