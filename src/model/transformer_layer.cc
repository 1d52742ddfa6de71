#include "src/model/transformer_layer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace sluice {
namespace {

// The stash. Each entry is made from those before it.
enum Entry : uint8_t {
  kInput,
  kAttentionInput,
  kProjected,
  kAttended,
  kResidual,
  kMlpInput,
  kExpanded,  // a tiled MLP has neither this nor the next
  kActivated,
};

const at::Tensor& peek(const Stash& stash, Entry entry) { return stash[entry].at(0); }

// For an entry's last use: its memory is free as soon as the result is.
at::Tensor take(Stash& stash, Entry entry) { return std::exchange(stash[entry], {}).at(0); }

// An entry that a Linear multiplies is a GemmOperand. The first three tensors may be large.
constexpr int kFactorTensors = 3;

std::vector<at::Tensor> entry_of(const GemmOperand& factor) {
  return {factor.values, factor.codes, factor.transposed_fp8, factor.scale};
}

GemmOperand factor_of(const std::vector<at::Tensor>& entry) {
  return {entry.at(0), entry.at(1), entry.at(2), entry.at(3)};
}

GemmOperand take_factor(Stash& stash, Entry entry) {
  return factor_of(std::exchange(stash[entry], {}));
}

const char* by_family(const UnitBuilder& builder, const char* gpt2, const char* llama) {
  return builder.architecture.family == Family::kGpt2 ? gpt2 : llama;
}

// GPT-2 starts the projections into the residual stream smaller, the more of them there are.
float residual_deviation(const Architecture& model) {
  const auto branches = static_cast<float>(2 * model.layers.size());
  return model.initial_deviation / (model.family == Family::kGpt2 ? std::sqrt(branches) : 1);
}

}  // namespace

TransformerLayer::TransformerLayer(const UnitBuilder& builder, const ModelOptions& options,
                                   const Architecture::Layer& layer,
                                   std::shared_ptr<RopeTable> rope)
    : prefix_(builder.prefix),
      dropout_(builder.architecture.dropouts.residual),
      attention_norm_(builder, by_family(builder, "ln_1", "input_layernorm"),
                      builder.architecture.hidden),
      attention_(builder, options, layer, std::move(rope)),
      output_(
          builder, builder.architecture.heads * builder.architecture.head_dim,
          {{by_family(builder, "attn.c_proj", "self_attn.o_proj"), builder.architecture.hidden}},
          builder.architecture.output_bias, residual_deviation(builder.architecture)),
      mlp_norm_(builder, by_family(builder, "ln_2", "post_attention_layernorm"),
                builder.architecture.hidden),
      mlp_(builder, options, residual_deviation(builder.architecture)) {
  builder.layout.blocks.push_back(describe(builder, options, layer.window));
}

at::Tensor TransformerLayer::forward(const BlockCall& call, const at::Tensor& input, Stash& stash) {
  stash[kInput] = {input};
  recompute(call, stash);
  const at::Tensor branch = mlp_forward(call, stash);
  kernels::dropout(branch, dropout(call, "mlp"));
  return branch.add_(peek(stash, kResidual));
}

at::Tensor TransformerLayer::mlp_forward(const BlockCall& call, Stash& stash) const {
  if (mlp_.tile() > 0) return mlp_.forward_by_tiles(call, peek(stash, kMlpInput));
  GemmOperand activated = take_factor(stash, kActivated);
  at::Tensor branch = mlp_.contract(call, activated);
  activated.codes.reset();  // backward reads only their transpose, and nothing is made from them
  stash[kActivated] = entry_of(activated);
  return branch;
}

// The forward up to its last projection, whose result the backward does not need.
void TransformerLayer::recompute(const BlockCall& call, Stash& stash) {
  const auto missing = [&](Entry entry) { return stash[entry].empty(); };
  // Stashes the norm of input + residual, and returns that sum.
  const auto normalize_for_mlp = [&](const at::Tensor& input, const at::Tensor& residual) {
    const auto [sum, output] = mlp_norm_.forward(call, input, residual, mlp_.input_forms(call));
    stash[kMlpInput] = entry_of(output);
    return sum;
  };
  if (missing(kAttentionInput)) {
    const Fp8Forms forms = attention_.projection().input_forms(call);
    stash[kAttentionInput] =
        entry_of(attention_norm_.forward(call, peek(stash, kInput), {}, forms).output);
  }
  if (missing(kProjected)) {
    stash[kProjected] = {attention_.project(call, factor_of(stash[kAttentionInput]))};
  }
  if (missing(kAttended)) stash[kAttended] = attention_.attend(call, peek(stash, kProjected));
  if (missing(kResidual)) {
    const at::Tensor branch = output_.forward(call, {peek(stash, kAttended).flatten(1)});
    kernels::dropout(branch, dropout(call, "output"));
    stash[kResidual] = {normalize_for_mlp(branch, peek(stash, kInput))};
  }
  if (missing(kMlpInput)) normalize_for_mlp(peek(stash, kResidual), {});
  if (mlp_.tile() > 0) return;
  if (missing(kExpanded)) stash[kExpanded] = {mlp_.expand(call, factor_of(stash[kMlpInput]))};
  if (missing(kActivated))
    stash[kActivated] = entry_of(mlp_.activate(call, peek(stash, kExpanded)));
}

at::Tensor TransformerLayer::backward(const BlockCall& call, const at::Tensor& grad_output,
                                      Stash& stash) {
  at::Tensor grad = mlp_backward(call, undo_dropout(call, "mlp", grad_output), stash);
  const at::Tensor grad_residual =
      mlp_norm_.backward(call, grad, take(stash, kResidual), grad_output);

  grad = output_.backward(call, {undo_dropout(call, "output", grad_residual)},
                          {peek(stash, kAttended).flatten(1)});
  grad = attention_.attend_backward(call, grad, take(stash, kProjected),
                                    std::exchange(stash[kAttended], {}));
  grad = attention_.projection().backward(call, {grad}, take_factor(stash, kAttentionInput));
  return attention_norm_.backward(call, grad, take(stash, kInput), grad_residual);
}

at::Tensor TransformerLayer::mlp_backward(const BlockCall& call, const at::Tensor& grad_branch,
                                          Stash& stash) const {
  if (mlp_.tile() > 0) return mlp_.backward_by_tiles(call, grad_branch, take(stash, kMlpInput));
  return mlp_.backward(
      call, grad_branch,
      {take_factor(stash, kMlpInput), take(stash, kExpanded), take_factor(stash, kActivated)});
}

at::Tensor TransformerLayer::undo_dropout(const BlockCall& call, const char* branch,
                                          const at::Tensor& grad_sum) const {
  const kernels::Dropout mask = dropout(call, branch);
  at::Tensor grad = mask.probability > 0 ? grad_sum.clone() : grad_sum;
  kernels::dropout(grad, mask);
  return grad;
}

kernels::Dropout TransformerLayer::dropout(const BlockCall& call, const char* branch) const {
  return call.batch.dropout(prefix_ + branch, dropout_);
}

// Bytes a token.
struct TransformerLayer::Widths {
  Widths(const Architecture& model, int64_t element, bool in_codes)
      : hidden(model.hidden * element),
        queries(model.heads * model.head_dim * element),
        keys_and_values(2 * model.key_value_heads * model.head_dim * element),
        projected(queries + keys_and_values),
        log_sums(model.heads * size_of(DType::kFp32)),
        activated(model.feed_forward * element),
        expanded(activated * inputs_per_output(model.activation)),
        stashed_activated(in_codes ? model.feed_forward : activated) {}

  int64_t hidden;
  int64_t queries;
  int64_t keys_and_values;
  int64_t projected;
  int64_t log_sums;
  int64_t activated;
  int64_t expanded;
  int64_t stashed_activated;
};

BlockLayout TransformerLayer::describe(const UnitBuilder& builder, const ModelOptions& options,
                                       int64_t window) const {
  const Architecture& model = builder.architecture;
  const Widths bytes(model, size_of(options.precision), mlp_.takes_codes());
  // A norm's two forms in fp8 take as many bytes as its values would.
  const int tensors = attention_.projection().takes_codes() ? kFactorTensors : 1;

  // A token sees half of its row on average, and fewer if the window cuts that off.
  const auto row = static_cast<double>(options.sequence_length);
  const double reach = window > 0 ? std::min(row, static_cast<double>(window)) : row;
  const double seen = reach * (1 - (reach / (2 * row)));
  const Cost attend{.attention_flops =
                        4 * seen * static_cast<double>(model.heads * model.head_dim)};
  const auto moving = [](int64_t count, Cost cost = {}) {
    cost.bytes = static_cast<double>(count);
    return cost;
  };

  BlockLayout block{
      .name = builder.layout.units.at(builder.unit).name,
      .units = {builder.unit},
      .saved = {{"input", bytes.hidden, false},
                {"attention input", bytes.hidden, true, moving(2 * bytes.hidden), tensors},
                {"projected", bytes.projected, true,
                 moving(2 * bytes.projected, attention_.projection().cost())},
                {"attended", bytes.queries + bytes.log_sums, true, attend, /*tensors=*/2},
                {"residual", bytes.hidden, true, moving(2 * bytes.hidden, output_.cost())},
                {"mlp input", bytes.hidden, true, moving(2 * bytes.hidden), tensors},
                {"expanded", bytes.expanded, true, mlp_.up().cost()},
                {"activated", bytes.stashed_activated, true,
                 moving(bytes.expanded + bytes.activated), tensors}},
      .forward = moving(3 * bytes.hidden, mlp_.down().cost()),
      .output_bytes_per_token = bytes.hidden,
      .cached_bytes_per_token = bytes.keys_and_values};
  for (const SavedEntry& entry : block.saved) block.forward += entry.cost;
  while (mlp_.tile() > 0 && block.saved.size() > kExpanded) {
    block.repeated += block.saved.back().cost;
    block.saved.pop_back();
  }
  if (builder.adapter_unit) block.units.push_back(*builder.adapter_unit);
  describe_temporaries(bytes, options, block);
  return block;
}

void TransformerLayer::describe_temporaries(const Widths& bytes, const ModelOptions& options,
                                            BlockLayout& block) const {
  const int64_t element = size_of(options.precision);
  const bool references = options.device == DeviceKind::kCpu || options.precision == DType::kFp32;

  int64_t in_attention = (3 * bytes.projected) + (4 * bytes.queries);
  if (options.sequence_parallel > 1) {
    const int64_t copies = attention_.copies_in(options.sequence_parallel);
    block.exchanged_bytes_per_token = (2 * bytes.queries) + (copies * bytes.keys_and_values);
    in_attention += 2 * block.exchanged_bytes_per_token;
  }
  // Three narrow products and their gradients, and the input under an adapter's dropout.
  const int64_t in_adapters =
      options.lora.enabled
          ? (6 * options.lora.rank * element) + (options.lora.dropout > 0 ? bytes.activated : 0)
          : 0;
  // The references make fp32 temporaries, and attention's holds a few tiles of scores.
  const int64_t in_references =
      references ? 3 * bytes.expanded * size_of(DType::kFp32) / element : 0;
  const int64_t scores = references ? 5 * options.sequence_length * bytes.log_sums : 0;
  const int64_t intermediates = bytes.expanded + bytes.activated;

  block.slice_tokens = reference::kAttentionTile;
  if (mlp_.tile() > 0) {
    const int64_t in_tile = intermediates + bytes.expanded + in_adapters + in_references;
    block.scratch_bytes_per_token = in_attention + in_adapters;
    block.slice_bytes_per_token = std::max(scores, in_tile * mlp_.tile() / block.slice_tokens);
  } else {
    // The backward peaks in the activation, where a gradient has replaced the stashed one, or in
    // attention once the MLP's entries are gone.
    const int64_t stashed = bytes.expanded + bytes.stashed_activated;
    block.scratch_bytes_per_token = std::max(intermediates + bytes.expanded, in_attention) -
                                    stashed + in_adapters + in_references;
    block.slice_bytes_per_token = scores;
  }
  if (options.fp8) {
    // The largest matrix, rounded. The CPU widens it again. Rounded activations fit in the above.
    const int64_t matrix =
        std::max(bytes.expanded, bytes.projected) * bytes.hidden / (element * element);
    block.slice_bytes_per_token += matrix * (references ? 7 : 1) / block.slice_tokens;
  }
}

}  // namespace sluice
