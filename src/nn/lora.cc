#include "src/nn/lora.h"

#include <cmath>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/text.h"
#include "src/kernels/fused.h"
#include "src/kernels/tensor.h"

namespace sluice::nn {
namespace {

// `to` may be some columns of a matrix, and may hold anything.
void set_product(const at::Tensor& to, const at::Tensor& a, const at::Tensor& b, double scale = 1) {
  to.addmm_(a, b, /*beta=*/0, scale);
}

}  // namespace

plan::Initializer adapter_initializer(int64_t inputs) {
  return {.deviation = 1 / std::sqrt(3 * static_cast<float>(inputs))};
}

bool LoraAdapters::adapts(const UnitBuilder& builder, const Projection& projection) {
  const checkpoint::LoraConfig& lora = builder.options.lora;
  return lora.adapts(projection.name) && !lora.trains_whole(builder.prefix + projection.name);
}

std::optional<LoraAdapters> LoraAdapters::add_to(const UnitBuilder& builder,
                                                 const LinearSpec& spec) {
  const checkpoint::LoraConfig& lora = builder.options.lora;
  const int64_t inputs = spec.inputs;
  LoraAdapters adapters;
  std::vector<plan::NamedTensor> downs;
  int64_t next_column = 0;
  for (const Projection& projection : spec.outputs) {
    const auto& [name, width] = projection;
    const int64_t column = std::exchange(next_column, next_column + width);
    if (!adapts(builder, projection)) continue;
    const std::string module = str(checkpoint::kAdapterPrefix, builder.prefix, name);
    downs.push_back(
        {str(module, checkpoint::kAdapterDown), {lora.rank, inputs}, adapter_initializer(inputs)});
    const plan::ParameterId up = builder.layout.add_parameter(
        builder.adapter_unit(), {{str(module, checkpoint::kAdapterUp), {width, lora.rank}}});
    adapters.targets_.push_back({up, column, width});
    adapters.cost_.flops += 2 * static_cast<double>(lora.rank * (inputs + width));
  }
  if (downs.empty()) return std::nullopt;
  adapters.down_ = builder.layout.add_parameter(builder.adapter_unit(), downs);
  adapters.outputs_ = next_column;
  adapters.cost_ =
      moving(builder.bytes(((lora.dropout > 0 ? 5 : 1) * inputs) + next_column), adapters.cost_);
  adapters.scale_ = lora.scale();
  adapters.dropout_ = static_cast<float>(lora.dropout);
  adapters.dropout_name_ = downs[0].name;
  // Up to three narrow products and their gradients, and the input under dropout.
  adapters.scratch_bytes_ = builder.bytes((6 * lora.rank) + (lora.dropout > 0 ? inputs : 0));
  return adapters;
}

at::Tensor LoraAdapters::backward_weights(const Call& call, const at::Tensor& grad_output,
                                          const at::Tensor& input) const {
  const at::Tensor seen = dropped(call, input);
  add_up_gradients(call, grad_output, narrow(call, seen));
  at::Tensor grad = grad_narrow(call, grad_output);
  add_down_gradient(call, grad, seen);
  return grad;
}

kernels::Dropout LoraAdapters::mask(const Call& call) const {
  return call.batch.dropout(dropout_name_, dropout_);
}

at::Tensor LoraAdapters::dropped(const Call& call, const at::Tensor& input) const {
  const kernels::Dropout dropout = mask(call);
  at::Tensor result = dropout.probability > 0 ? input.clone() : input;
  kernels::dropout(result, dropout);
  return result;
}

at::Tensor LoraAdapters::narrow(const Call& call, const at::Tensor& dropped) const {
  const at::Tensor down = call.weight(down_);
  at::Tensor product = dropped.new_empty({dropped.size(0), down.size(0)});
  if (!call.adapters) return product.zero_();
  set_product(product, dropped, down.t(), scale_);
  return product;
}

at::Tensor LoraAdapters::widen(const Call& call, const at::Tensor& narrow) const {
  at::Tensor term = narrow.new_empty({narrow.size(0), outputs_});
  const std::vector<at::Tensor> parts = by_target(narrow);
  int64_t written = 0;  // columns
  for (size_t i = 0; i < targets_.size(); ++i) {
    const Target& target = targets_[i];
    term.slice(1, written, target.first_column).zero_();
    set_product(target.part_of(term), parts[i], call.weight(target.up).t());
    written = target.first_column + target.width;
  }
  term.slice(1, written).zero_();
  return term;
}

at::Tensor LoraAdapters::grad_narrow(const Call& call, const at::Tensor& grad_output) const {
  at::Tensor grad = grad_output.new_empty({grad_output.size(0), call.layout.at(down_).shape[0]});
  const std::vector<at::Tensor> parts = by_target(grad);
  for (size_t i = 0; i < targets_.size(); ++i)
    set_product(parts[i], targets_[i].part_of(grad_output), call.weight(targets_[i].up), scale_);
  return grad;
}

void LoraAdapters::add_up_gradients(const Call& call, const at::Tensor& grad_output,
                                    const at::Tensor& narrow) const {
  const std::vector<at::Tensor> parts = by_target(narrow);
  for (size_t i = 0; i < targets_.size(); ++i) {
    const Target& target = targets_[i];
    kernels::add_product(call.gradient(target.up), target.part_of(grad_output).t(), parts[i]);
  }
}

void LoraAdapters::add_down_gradient(const Call& call, const at::Tensor& grad_narrow,
                                     const at::Tensor& dropped) const {
  kernels::add_product(call.gradient(down_), grad_narrow.t(), dropped);
}

at::Tensor LoraAdapters::backward_input(const Call& call, const at::Tensor& grad_narrow) const {
  at::Tensor term = grad_narrow.mm(call.weight(down_));
  kernels::dropout(term, mask(call));
  return term;
}

std::shared_ptr<TokenRows> TokenRows::add_to(const UnitBuilder& builder, plan::ParameterId matrix) {
  const checkpoint::LoraConfig& lora = builder.options.lora;
  if (!lora.enabled || !lora.tokens || lora.tokens->empty() || builder.layout.trains(matrix))
    return nullptr;
  const plan::NamedTensor frozen = builder.layout.at(matrix).tensors.at(0);
  if (lora.tokens->back() >= frozen.shape[0]) {
    throw InputError("lora.train_tokens has ", lora.tokens->back(), "; expected ids below the ",
                     "model's vocabulary of ", frozen.shape[0]);
  }
  auto rows = std::make_shared<TokenRows>();
  rows->ids_ = *lora.tokens;
  const std::string module = checkpoint::module_of(frozen.name);
  rows->rows_ = builder.layout.add_parameter(
      builder.layout.add_unit(builder.layout.units[matrix.unit].name + " tokens",
                              {builder.options.precision, builder.options.state}),
      {{str(checkpoint::kAdapterPrefix, module, checkpoint::kAdapterTokenRows),
        {std::ssize(rows->ids_), frozen.shape[1]}}});
  return rows;
}

// Products with a one-hot matrix are exact, and unlike a scatter they add in a fixed order.
void TokenRows::replace_embeddings(const Call& call, const at::Tensor& hidden) const {
  const at::Tensor same = matches(call);
  hidden.masked_fill_(same.any(1, /*keepdim=*/true), 0)
      .addmm_(same.to(hidden.scalar_type()), call.weight(rows_));
}

void TokenRows::embeddings_backward(const Call& call, const at::Tensor& grad_output) const {
  kernels::add_product(call.gradient(rows_), matches(call).to(grad_output.scalar_type()).t(),
                       grad_output);
}

void TokenRows::replace_logits(const Call& call, const at::Tensor& hidden,
                               const at::Tensor& logits) const {
  logits.index_copy_(1, ids_on(logits.device()), hidden.mm(call.weight(rows_).t()));
}

at::Tensor TokenRows::logits_backward(const Call& call, const at::Tensor& hidden,
                                      const at::Tensor& grad_logits) const {
  const at::Tensor& ids = ids_on(hidden.device());
  const at::Tensor grad = grad_logits.index_select(1, ids);
  grad_logits.index_fill_(1, ids, 0);
  kernels::add_product(call.gradient(rows_), grad.t(), hidden);
  return grad.mm(call.weight(rows_));
}

const at::Tensor& TokenRows::ids_on(at::Device device) const {
  if (!ids_on_device_.defined()) ids_on_device_ = kernels::upload(ids_, device);
  return ids_on_device_;
}

at::Tensor TokenRows::matches(const Call& call) const {
  const at::Tensor& tokens = call.batch.tokens;
  return tokens.unsqueeze(1).eq(ids_on(tokens.device()));
}

}  // namespace sluice::nn
