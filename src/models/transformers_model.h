// A model whose layers are transformers' own. Python implements these interfaces, so they exist
// only in a process that runs it. docs/architecture.md says how a command gets into one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sluice/core/json.h"
#include "src/checkpoint/tensor_map.h"
#include "src/engine/hook_driver.h"
#include "src/formats/model_config.h"
#include "src/nn/head.h"

namespace sluice::models {

// In the checkpoints of a model that hooks drive: what it keeps beside its parameters.
inline constexpr const char* kBuffersFile = "buffers.safetensors";

// A layout for hooks, of `blocks` as python/sluice/_module/blocks.py describes them. It takes the
// units' formats from `trained`.
plan::ModelLayout layout_of_blocks(const Json& blocks, const plan::UnitFormat& trained);
// Reads pieces of the tensors that `whole` makes, and keeps the last few of those.
checkpoint::TensorReader piecewise(std::function<at::Tensor(const std::string& name)> whole);

using NamedTensors = std::map<std::string, at::Tensor>;

class TransformersModel {
 public:
  struct Facts {
    int64_t vocabulary = 0;
    int64_t hidden = 0;
    int64_t max_positions = 0;
    int64_t layers = 0;
    std::vector<std::string> projections;  // that can have adapters, named within a layer
    std::vector<std::string> towers;       // modules beside the language model, which get none
    double router_loss = 0;                // the weight that its config asks for
    bool takes_images = false;
  };

  // What is trained of it.
  struct Tuning {
    checkpoint::LoraConfig lora;      // with its targets as PEFT needs them
    std::vector<std::string> frozen;  // patterns of parameters' names
  };
  Tuning tuning_for(const nn::DecoderOptions& options) const;

  // Its modules on a store.
  class Attached {
   public:
    enum class Mode : uint8_t { kTraining, kEvaluating, kWithoutAdapters };
    using AtHead = std::function<void(nn::HeadCall& head)>;

    virtual ~Attached() = default;

    // An InputError unless the model is causal, and its logits can be made a few at a time.
    virtual void examine() = 0;
    // Begins to read the images that the next step will need.
    virtual void read_ahead(const std::vector<std::string>& attachments) = 0;
    // Takes the micro-batches through the model in lock-step, and in training back again.
    virtual void sweep(std::span<const nn::MicroBatch> batches, Mode mode, uint64_t seed,
                       const AtHead& at_head) = 0;
    // The logits that follow each part that reaches the end of its sequence, if there is any.
    virtual at::Tensor extend(std::span<const nn::Continuation> parts) = 0;
    virtual void save_buffers(const std::filesystem::path& folder) = 0;
    virtual void load_buffers(const std::filesystem::path& folder) = 0;
  };

  // Writes weights under the names, and in the shapes, of the model's published files.
  class Writer {
   public:
    virtual ~Writer() = default;

    virtual void add(const NamedTensors& unit) = 0;
    virtual void finish() = 0;
  };

  // `weights` is a Hugging Face folder or a checkpoint.
  using Opener = std::function<std::shared_ptr<const TransformersModel>(
      const formats::ModelConfig& config, const std::optional<std::filesystem::path>& weights)>;
  static Opener& opener();  // null, unless this process runs Python

  virtual ~TransformersModel() = default;

  virtual Facts facts() const = 0;
  virtual Json blocks(const Tuning& tuning) const = 0;
  // One of the base's tensors, whole. With no folder of weights it is drawn from `seed`.
  virtual at::Tensor read(const std::string& name, int64_t seed) const = 0;
  // `tokenizer` is as in CorpusContext. The processor of images lies beside it.
  virtual std::unique_ptr<Attached> attach(engine::HookDriver& driver, const Tuning& tuning,
                                           std::optional<float> dropout,
                                           const std::optional<std::string>& tokenizer,
                                           const MemoryConfig& memory) const = 0;
  // It takes the buffers from the kBuffersFile in `buffers`, if given, and else from the base.
  virtual std::unique_ptr<Writer> writer(
      const std::filesystem::path& folder, DType dtype,
      const std::optional<std::filesystem::path>& buffers) const = 0;
};

}  // namespace sluice::models
