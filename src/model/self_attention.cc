#include "src/model/self_attention.h"

#include <cmath>
#include <utility>

#include <ATen/ops/empty.h>

#include "src/model/key_value_cache.h"
#include "src/model/team.h"

namespace sluice {
namespace {

std::vector<Projection> projections_of(const Architecture& model) {
  const int64_t queries = model.heads * model.head_dim;
  const int64_t keys = model.key_value_heads * model.head_dim;
  if (model.family == Family::kGpt2) return {{"attn.c_attn", queries + (2 * keys)}};
  return {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
}

// [tokens, heads, head_dim] as a matrix with a row for each head.
at::Tensor head_rows(const at::Tensor& heads) { return heads.contiguous().flatten(0, 1); }

}  // namespace

kernels::Rotation RopeTable::rotation(const MicroBatch& batch, bool inverse) {
  if (!table_.defined()) {
    const at::Tensor table = at::empty({positions_, std::ssize(rope_.frequencies), 2}, at::kFloat);
    auto* next = table.mutable_data_ptr<float>();
    for (int64_t position = 0; position < positions_; ++position) {
      for (const float frequency : rope_.frequencies) {
        const float angle = static_cast<float>(position) * frequency;
        *next++ = std::cos(angle) * rope_.amplitude;
        *next++ = std::sin(angle) * rope_.amplitude;
      }
    }
    table_ = table.to(batch.positions.device());
  }
  return {table_, batch.positions, inverse};
}

SelfAttention::SelfAttention(const UnitBuilder& builder, const ModelOptions& options,
                             const Architecture::Layer& layer, std::shared_ptr<RopeTable> rope)
    : heads_(builder.architecture.heads),
      key_value_heads_(builder.architecture.key_value_heads),
      layer_(layer),
      name_(builder.prefix + "attention"),
      dropout_(builder.architecture.dropouts.attention),
      deterministic_(options.deterministic),
      projection_(builder, builder.architecture.hidden, projections_of(builder.architecture),
                  builder.architecture.qkv_bias, builder.architecture.initial_deviation),
      rope_(std::move(rope)) {
  if (builder.architecture.qk_norm) {
    const int64_t head_dim = builder.architecture.head_dim;
    head_norms_ = {{builder, "self_attn.q_norm", head_dim},
                   {builder, "self_attn.k_norm", head_dim}};
  }
}

// Where RoPE is applied: the backward of a head's norm needs the projection as it was. So a model
// with those norms stashes it untouched, and prepare() norms and rotates a copy on each use. Any
// other model rotates it once, in place.
at::Tensor SelfAttention::project(const BlockCall& call, const GemmOperand& input) const {
  at::Tensor projected = projection_.forward(call, input);
  if (rope_ && !head_norms_) {
    const at::Tensor queries_and_keys =
        projected.unflatten(1, {heads_ + (2 * key_value_heads_), -1})
            .slice(1, 0, heads_ + key_value_heads_);
    kernels::rope(queries_and_keys, queries_and_keys, rope_->rotation(call.batch, false));
  }
  return projected;
}

kernels::Heads SelfAttention::prepare(const BlockCall& call, const at::Tensor& projected) const {
  kernels::Heads heads = split(projected);
  if (!head_norms_) return heads;
  const auto norm_and_rotate = [&](const Normalization& norm, const at::Tensor& raw) {
    at::Tensor result = norm.forward(call, head_rows(raw)).view(raw.sizes());
    kernels::rope(result, result, rope_->rotation(call.batch, false));
    return result;
  };
  return {norm_and_rotate(head_norms_->queries, heads.queries),
          norm_and_rotate(head_norms_->keys, heads.keys), heads.values};
}

kernels::Attended SelfAttention::attend(const BlockCall& call, const at::Tensor& projected) const {
  const MicroBatch& batch = call.batch;
  kernels::Heads heads = prepare(call, projected);
  if (batch.cache != nullptr) heads = batch.cache->add(name_, heads, batch.cache_places);
  if (batch.team != nullptr) heads = to_own_heads(*batch.team, heads);
  kernels::Attended attended = kernels::attention_forward(settings(call), heads);
  if (batch.team != nullptr) attended[0] = batch.team->to_tokens(attended[0]);
  return attended;
}

kernels::Heads SelfAttention::to_own_heads(const Team& team, const kernels::Heads& heads) const {
  const auto copied = [&](const at::Tensor& shared) {
    return shared.unsqueeze(2).expand({-1, -1, copies_in(team.size()), -1}).flatten(1, 2);
  };
  return {team.to_heads(heads.queries), team.to_heads(copied(heads.keys)),
          team.to_heads(copied(heads.values))};
}

// The gradients of what prepare() returns. The stash holds this rank's own tokens, as it does with
// no team, so a team trades them again.
kernels::Heads SelfAttention::differentiate(const BlockCall& call, const at::Tensor& grad_output,
                                            const at::Tensor& projected,
                                            kernels::Attended attended) const {
  const Team* team = call.batch.team;
  if (team == nullptr) {
    return kernels::attention_backward(settings(call), prepare(call, projected), attended,
                                       grad_output);
  }
  const kernels::Heads heads = to_own_heads(*team, prepare(call, projected));
  attended[0] = team->to_heads(attended[0]);
  const kernels::Heads grad =
      kernels::attention_backward(settings(call), heads, attended, team->to_heads(grad_output));
  const auto summed = [&](const at::Tensor& copies) {
    return team->to_tokens(copies).unflatten(1, {key_value_heads_, -1}).sum(2);
  };
  return {team->to_tokens(grad.queries), summed(grad.keys), summed(grad.values)};
}

at::Tensor SelfAttention::attend_backward(const BlockCall& call, const at::Tensor& grad_attended,
                                          const at::Tensor& projected,
                                          const kernels::Attended& attended) const {
  const kernels::Heads grad =
      differentiate(call, grad_attended.view(attended.at(0).sizes()), projected, attended);
  at::Tensor grad_projected = projected.new_empty(projected.sizes());
  const kernels::Heads to = split(grad_projected);
  const kernels::Heads raw = split(projected);

  const auto undo = [&](at::Tensor kernels::Heads::* part, Normalization HeadNorms::* norm) {
    const at::Tensor& from = grad.*part;
    if (head_norms_) {
      kernels::rope(from, from, rope_->rotation(call.batch, true));
      const at::Tensor rows =
          ((*head_norms_).*norm).backward(call, head_rows(from), head_rows(raw.*part));
      (to.*part).copy_(rows.view(from.sizes()));
    } else if (rope_) {
      kernels::rope(to.*part, from, rope_->rotation(call.batch, true));
    } else {
      (to.*part).copy_(from);
    }
  };
  undo(&kernels::Heads::queries, &HeadNorms::queries);
  undo(&kernels::Heads::keys, &HeadNorms::keys);
  to.values.copy_(grad.values);
  return grad_projected;
}

kernels::Heads SelfAttention::split(const at::Tensor& projected) const {
  const std::vector<at::Tensor> parts =
      projected.unflatten(1, {heads_ + (2 * key_value_heads_), -1})
          .split_with_sizes({heads_, key_value_heads_, key_value_heads_}, 1);
  return {parts[0], parts[1], parts[2]};
}

kernels::Attention SelfAttention::settings(const BlockCall& call) const {
  const MicroBatch& batch = call.batch;
  const kernels::Dropout dropout = batch.attention_dropout(name_, dropout_);
  const int member = batch.team != nullptr ? batch.team->member() : 0;
  return {.segments = &batch.segments,
          .scale = layer_.attention_scale,
          .window = layer_.window,
          .dropout = dropout,
          .fused_seed = dropout.key.bits(batch.first_token_id) + member,
          .deterministic = deterministic_,
          .first_head = member * heads_ / call.layout.sequence_parallel,
          .sequences = batch.cache != nullptr ? &batch.sequences : nullptr};
}

}  // namespace sluice
