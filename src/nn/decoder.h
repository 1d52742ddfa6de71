#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "src/engine/pass.h"
#include "src/nn/embedding.h"
#include "src/nn/head.h"
#include "src/nn/layer.h"

namespace sluice::nn {

// A language model without its weights: the embedding, the layers and the head, a block each.
// Building one touches no device and allocates no tensor.
class Decoder {
 public:
  Decoder(const DecoderSpec& spec, const DecoderOptions& options);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const plan::ModelLayout& layout() const { return layout_; }
  const Head& head() const { return *head_; }
  const std::vector<std::string>& lora_targets() const { return lora_targets_; }  // spelled out
  // Whether a sequence that has just grown to `length` needs all its keys and values made again.
  bool outgrows_cache_at(int64_t length) const;
  bool decodes_without_host(at::Device device) const;  // as in Sublayer

  // Under DecoderOptions::stores_fp8, these frozen units must go through round_unit() once they are
  // loaded, and every pass be given the `scales` that it adds to.
  const std::vector<int>& units_in_fp8() const { return units_in_fp8_; }
  void round_unit(int unit, const at::Tensor& whole, WeightScales& scales) const;

 private:
  friend class DecoderPass;
  UnitBuilder add_unit(const std::string& name, const std::string& prefix);

  DecoderOptions options_;
  plan::ModelLayout layout_;
  RopeTables rope_tables_;
  Embedding embedding_;
  std::vector<Layer> layers_;
  std::optional<Head> head_;
  std::vector<std::string> lora_targets_;
  std::vector<int> units_in_fp8_;
};

// A decoder on some micro-batches, for the engine to run.
class DecoderPass final : public engine::TrainingPass {
 public:
  // Runs the head. In training it returns the gradient of the head's input.
  using AtHead = std::function<at::Tensor(const Call& call, const at::Tensor& input)>;

  // Without `adapters`, a LoRA model is its base.
  DecoderPass(const Decoder& decoder, std::vector<MicroBatch> batches, AtHead at_head,
              bool adapters = true, WeightScales scales = {}, LoadBalance* balance = nullptr)
      : decoder_(decoder),
        batches_(std::move(batches)),
        at_head_(std::move(at_head)),
        adapters_(adapters),
        scales_(std::move(scales)),
        balance_(balance) {}

  std::vector<int64_t> micro_batch_sizes() const override;
  at::Tensor forward(const engine::BlockCall& block, const at::Tensor& input,
                     engine::SavedActivations& saved) override;
  at::Tensor finish(const engine::BlockCall& block, const at::Tensor& input) override;
  void recompute(const engine::BlockCall& block, engine::SavedActivations& saved) override;
  at::Tensor backward(const engine::BlockCall& block, const at::Tensor& grad_output,
                      engine::SavedActivations& saved) override;

 private:
  Call call_of(const engine::BlockCall& block) {
    return {block.units(), batches_.at(block.micro_batch), adapters_, scales_, balance_};
  }
  bool is_idle(const engine::BlockCall& block) const {
    return batches_.at(block.micro_batch).is_idle();
  }
  at::Tensor serve(const engine::BlockCall& block, bool backward);
  const Layer& layer_of(const engine::BlockCall& block) const {
    return decoder_.layers_.at(block.index - 1);
  }

  const Decoder& decoder_;
  std::vector<MicroBatch> batches_;
  AtHead at_head_;
  bool adapters_;
  WeightScales scales_;  // no unit is updated before its last use in a pass
  LoadBalance* balance_;
};

}  // namespace sluice::nn
