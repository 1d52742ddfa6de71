#include "src/nn/attention.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sluice::nn {
namespace {

using Of = RopeTable::Of;

// [tokens, heads, head_dim] as the rows that `norm` takes, which may each span all heads.
at::Tensor rows_for(const Normalization& norm, const at::Tensor& heads) {
  return heads.view({heads.size(0), -1, norm.width()});
}

}  // namespace

SelfAttention::SelfAttention(const UnitBuilder& builder, const AttentionSpec& spec,
                             RopeTables& tables)
    : spec_(spec),
      name_(builder.prefix + "attention"),
      deterministic_(builder.options.deterministic),
      input_(builder, spec.input),
      norms_(spec.norms
                 ? std::optional(Norms{{builder, spec.norms->queries}, {builder, spec.norms->keys}})
                 : std::nullopt),
      output_(builder, spec.output),
      layout_(declare(builder)) {
  if (spec.sinks) {
    sinks_ = builder.add(
        builder.unit,
        {{builder.prefix + *spec.sinks, {spec.heads}, {.deviation = spec.input.deviation}}});
  }
  if (!spec.rope) return;
  rope_ = &tables.try_emplace(spec.rope.get(), *spec.rope, builder.options.sequence_length)
               .first->second;
}

SublayerLayout SelfAttention::declare(const UnitBuilder& builder) const {
  const DecoderOptions& options = builder.options;
  const int64_t width = (spec_.heads + (2 * spec_.key_value_heads)) * spec_.head_dim;
  const int64_t projected = builder.bytes(width);
  const int64_t queries = builder.bytes(spec_.heads * spec_.head_dim);
  const int64_t keys_and_values = projected - queries;
  const int64_t log_sums = spec_.heads * size_of(DType::kFp32);
  const int group = options.sequence_parallel;
  const int64_t exchanged = group > 1 ? (2 * queries) + (copies_in(group) * keys_and_values) : 0;

  const double seen = plan::mean_reach(static_cast<double>(options.sequence_length), spec_.window);
  const plan::Cost attend{.attention_flops =
                              4 * seen * static_cast<double>(spec_.heads * spec_.head_dim)};

  // The reference holds a few tiles of scores. No kernel has both a soft cap and dropout.
  const bool has_no_kernel = spec_.soft_cap > 0 && spec_.dropout.value_or(0) > 0;
  const int64_t scores = builder.runs_references() || has_no_kernel
                             ? 5 * kernels::kAttentionTile * options.sequence_length * log_sums
                             : 0;
  // cuDNN's workspace for ragged rows.
  const int64_t sums =
      builder.runs_references() ? 0 : 3 * spec_.heads * spec_.head_dim * size_of(DType::kFp32);
  return {.name = "attention",
          .dropout_name = "output",
          .takes_fp8 = input_.takes_fp8(),
          .reads_input = input_.reads_input(),
          .saved = {{"projected", projected, true, moving(2 * projected, input_.cost())},
                    {"attended", queries + log_sums, true, attend, /*tensors=*/2}},
          .output = output_.cost(),
          .scratch_bytes_per_token =
              std::max((3 * projected) + (4 * queries), (2 * (projected + queries)) + sums) +
              (2 * exchanged) + builder.reference_bytes(width) +
              std::max(input_.scratch_bytes_per_token(), output_.scratch_bytes_per_token()),
          .fixed_scratch_bytes = scores + (kernels::kRaggedTokenMultiple * sums),
          .matrix_bytes = input_.matrix_bytes(),
          .exchanged_bytes_per_token = exchanged,
          .cached_bytes_per_token = keys_and_values,
          .window = spec_.window};
}

bool SelfAttention::decodes_without_host(const at::TensorOptions& options) const {
  return kernels::has_fused_attention(options, spec_.head_dim);
}

int64_t SelfAttention::copies_in(int group) const {
  return group / std::gcd<int64_t>(group, spec_.key_value_heads);
}

void SelfAttention::recompute(const Call& call, const kernels::GemmOperand& input,
                              std::span<engine::SavedTensors> saved) const {
  if (saved[kProjected].empty()) saved[kProjected] = {project(call, input)};
  if (saved[kAttended].empty()) saved[kAttended] = attend(call, saved[kProjected][0]);
}

at::Tensor SelfAttention::output(const Call& call, const kernels::GemmOperand& /*input*/,
                                 std::span<engine::SavedTensors> saved) const {
  return output_.forward(call, {saved[kAttended][0].flatten(1)});
}

at::Tensor SelfAttention::backward(const Call& call, const at::Tensor& grad_output,
                                   kernels::GemmOperand input,
                                   std::span<engine::SavedTensors> saved) const {
  at::Tensor grad = output_.backward(call, {grad_output}, {saved[kAttended][0].flatten(1)});
  {
    const at::Tensor projected = take(saved[kProjected]);
    const kernels::Heads grad_heads = attend_backward(
        call, grad.unflatten(1, {spec_.heads, -1}), projected, std::exchange(saved[kAttended], {}));
    grad = prepare_backward(call, grad_heads, projected);
  }
  return input_.backward(call, {grad}, std::move(input));
}

// Where RoPE is applied
//
// The backward of the norms needs the projection as it was. So with norms it is saved untouched,
// and prepare() norms and rotates a copy on each use. Without them it is rotated once, in place.
at::Tensor SelfAttention::project(const Call& call, const kernels::GemmOperand& input) const {
  at::Tensor projected = input_.forward(call, input);
  if (rope_ == nullptr || norms_) return projected;
  const auto rotate = [&](Of which, int64_t first, int64_t count) {
    const at::Tensor heads = projected.unflatten(1, {-1, spec_.head_dim}).narrow(1, first, count);
    kernels::rope(heads, heads, rope_->rotation(which, call.batch));
  };
  if (rope_->turns_both_alike()) {
    rotate(Of::kKeys, 0, spec_.heads + spec_.key_value_heads);
  } else {
    rotate(Of::kQueries, 0, spec_.heads);
    rotate(Of::kKeys, spec_.heads, spec_.key_value_heads);
  }
  return projected;
}

kernels::Heads SelfAttention::split(const at::Tensor& projected) const {
  const std::vector<at::Tensor> parts =
      projected.unflatten(1, {-1, spec_.head_dim})
          .split_with_sizes({spec_.heads, spec_.key_value_heads, spec_.key_value_heads}, 1);
  return {parts[0], parts[1], parts[2]};
}

kernels::Heads SelfAttention::prepare(const Call& call, const at::Tensor& projected) const {
  kernels::Heads heads = split(projected);
  if (!norms_) return heads;
  const auto norm_and_rotate = [&](Of which, const Normalization& norm, const at::Tensor& raw) {
    at::Tensor result = norm.forward(call, rows_for(norm, raw)).view(raw.sizes());
    if (rope_ != nullptr) kernels::rope(result, result, rope_->rotation(which, call.batch));
    return result;
  };
  return {norm_and_rotate(Of::kQueries, norms_->queries, heads.queries),
          norm_and_rotate(Of::kKeys, norms_->keys, heads.keys), heads.values};
}

at::Tensor SelfAttention::prepare_backward(const Call& call, const kernels::Heads& grad,
                                           const at::Tensor& projected) const {
  at::Tensor grad_projected = projected.new_empty(projected.sizes());
  const kernels::Heads to = split(grad_projected);
  const kernels::Heads raw = split(projected);
  const auto undo = [&](Of which, at::Tensor kernels::Heads::* part) {
    const at::Tensor& from = grad.*part;
    if (rope_ != nullptr) {
      kernels::rope(norms_ ? from : to.*part, from,
                    rope_->rotation(which, call.batch, /*inverse=*/true));
    }
    if (norms_) {
      const Normalization& norm = which == Of::kQueries ? norms_->queries : norms_->keys;
      norm.backward(call, rows_for(norm, from.contiguous()), rows_for(norm, raw.*part), {},
                    rows_for(norm, to.*part));
    } else if (rope_ == nullptr) {
      (to.*part).copy_(from);
    }
  };
  undo(Of::kQueries, &kernels::Heads::queries);
  undo(Of::kKeys, &kernels::Heads::keys);
  to.values.copy_(grad.values);
  return grad_projected;
}

kernels::Heads SelfAttention::to_own_heads(const SequenceGroup& group,
                                           const kernels::Heads& heads) const {
  const auto copied = [&](const at::Tensor& shared) {
    return shared.unsqueeze(2).expand({-1, -1, copies_in(group.size()), -1}).flatten(1, 2);
  };
  return {group.to_heads(heads.queries), group.to_heads(copied(heads.keys)),
          group.to_heads(copied(heads.values))};
}

kernels::Attention SelfAttention::settings(const Call& call) const {
  const MicroBatch& batch = call.batch;
  const kernels::Dropout dropout = batch.attention_dropout(name_, spec_.dropout.value_or(0));
  const int member = batch.group != nullptr ? batch.group->member() : 0;
  const int64_t own_heads = spec_.heads / (batch.group != nullptr ? batch.group->size() : 1);
  return {.segments = &batch.segments,
          .scale = spec_.scale,
          .window = spec_.window,
          .soft_cap = spec_.soft_cap,
          .dropout = dropout,
          .fused_seed = dropout.key.bits(batch.first_token_id) + member,
          .deterministic = deterministic_,
          .first_head = member * own_heads,
          .sequences = batch.sequences ? &*batch.sequences : nullptr,
          .pages = batch.pages ? &*batch.pages : nullptr,
          .sinks = sinks_ ? call.weight(*sinks_).narrow(0, member * own_heads, own_heads)
                          : at::Tensor()};
}

kernels::Attended SelfAttention::attend(const Call& call, const at::Tensor& projected) const {
  const MicroBatch& batch = call.batch;
  kernels::Heads heads = prepare(call, projected);
  if (batch.cache != nullptr) {
    heads = batch.cache->add(name_, heads, batch.cache_places);
    if (batch.sequences) heads = batch.sequences->gather(heads);
  }
  if (batch.group != nullptr) heads = to_own_heads(*batch.group, heads);
  const kernels::Attention attention = settings(call);
  kernels::Attended attended =
      kernels::preferred_backend(attention, heads.queries).attend(attention, heads);
  if (batch.group != nullptr) attended[0] = batch.group->to_tokens(attended[0]);
  return attended;
}

// What is saved holds this rank's own tokens, with or without a group, so a group trades them
// again.
kernels::Heads SelfAttention::attend_backward(const Call& call, const at::Tensor& grad_output,
                                              const at::Tensor& projected,
                                              kernels::Attended attended) const {
  const SequenceGroup* group = call.batch.group;
  const auto backward = [&](const kernels::Heads& heads, const at::Tensor& grad) {
    const kernels::Attention attention = settings(call);
    const kernels::AttentionBackend backend = kernels::preferred_backend(attention, heads.queries);
    if (sinks_ && call.layout.trains(*sinks_)) {
      call.gradient(*sinks_)
          .narrow(0, attention.first_head, grad.size(1))
          .add_(backend.sinks_backward(attention, attended, grad));
    }
    return backend.backward(attention, heads, attended, grad);
  };
  if (group == nullptr) return backward(prepare(call, projected), grad_output);
  const kernels::Heads heads = to_own_heads(*group, prepare(call, projected));
  attended[0] = group->to_heads(attended[0]);
  const kernels::Heads grad = backward(heads, group->to_heads(grad_output));
  const auto summed = [&](const at::Tensor& copies) {
    return group->to_tokens(copies).unflatten(1, {spec_.key_value_heads, -1}).sum(2);
  };
  return {group->to_tokens(grad.queries), summed(grad.keys), summed(grad.values)};
}

}  // namespace sluice::nn
