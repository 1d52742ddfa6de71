// Runs a language model's micro-batches on a runtime, with native layers or with transformers' own.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/nn/load_balance.h"
#include "src/runtime/batches.h"
#include "src/runtime/loaded_model.h"
#include "src/runtime/runtime.h"

namespace sluice::runtime {

// An objective's work at the head, for each micro-batch of a pass.
class HeadLoss {
 public:
  virtual ~HeadLoss() = default;

  virtual void backward(nn::HeadCall& head) = 0;
  virtual void evaluate(nn::HeadCall& head) = 0;
  // As in StepSettings.
  virtual std::vector<double> totals() const = 0;
};

// The tokens that a pass of generation is to choose, as from kernels::sample().
struct Draw {
  at::Tensor after;  // int64: places among the pass's tokens, each the end of a sequence so far
  kernels::Sampling sampling;
  at::Tensor uniform;
};

// Collective, but for save(). All that computes does so within the store's compute scope.
class Layers {
 public:
  struct Step {
    double lr = 0;
    RandomKey dropout;
    bool apply = true;
  };

  virtual ~Layers() = default;

  // Once the store has the base's weights, and once it has a checkpoint's.
  virtual void after_loading() = 0;
  virtual void after_restoring(const std::filesystem::path& /*checkpoint*/) {}
  // Adds to a checkpoint what is not in the store.
  virtual void save(const std::filesystem::path& /*folder*/) {}

  // Begins to read the images that the next step will need.
  virtual void read_ahead(const std::vector<std::string>& /*attachments*/) {}
  virtual engine::StepResult step(const RankBatch& batch, std::vector<nn::MicroBatch> parts,
                                  HeadLoss& loss, const Step& settings) = 0;
  // The reference model is the shadow weights, or the base of a LoRA run that starts as that.
  virtual void evaluate(const RankBatch& batch, std::vector<nn::MicroBatch> parts, HeadLoss& loss,
                        bool as_reference) = 0;
  // Reads and extends the cache. There may be no parts.
  virtual at::Tensor extend(std::span<const nn::Continuation> parts, nn::KeyValueCache& cache,
                            const std::optional<Draw>& draw) = 0;

  // Null for transformers' layers, which also keep their own caches.
  virtual const nn::Decoder* decoder() const { return nullptr; }
  // Of the last step, if it is known.
  virtual std::optional<nn::RouterStatistics> routing() const { return std::nullopt; }
};

// Both arguments must outlive the result.
std::unique_ptr<Layers> make_native_layers(const LoadedModel& model, Runtime& runtime);
std::unique_ptr<Layers> make_transformers_layers(const LoadedModel& model, Runtime& runtime,
                                                 const MemoryConfig& memory);

}  // namespace sluice::runtime
