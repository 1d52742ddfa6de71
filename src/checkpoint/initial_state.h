#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sluice/core/random.h"
#include "src/checkpoint/adapter.h"
#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/tensor_map.h"
#include "src/checkpoint/wrapper.h"

namespace sluice::checkpoint {

// A faster way to RandomKey::normal(), from index `first` on.
using DrawNormals = std::function<void(RandomKey key, int64_t first, std::span<float> to)>;

// What a run starts from. Any range of a unit can be had alone, so a rank makes or reads only its
// shard. A source whose tensors are not the model's is an InputError. Thread safe.
class InitialState {
 public:
  // An element depends on the key, its tensor's name and its index in that tensor.
  static InitialState random(const TensorMap& tensors, RandomKey key,
                             DrawNormals draw_normals = nullptr);
  static InitialState from_folder(const TensorMap& tensors, const std::filesystem::path& folder,
                                  const Wrapper& wrapper);
  static InitialState from_checkpoint(const TensorMap& tensors,
                                      const std::shared_ptr<const Checkpoint>& checkpoint);

  InitialState merged_with(Adapter adapter) const;
  // The adapters that a LoRA run on this base begins with: random matrices, and the rows of its
  // trained `tokens` as they are.
  InitialState new_adapters(const TensorMap& adapters, RandomKey key,
                            std::vector<int64_t> tokens) const;
  // The same tensors, in another layout of the model.
  InitialState laid_out_as(const TensorMap& tensors) const { return {tensors, source_}; }
  // This state, and that of the model's other units.
  InitialState beside(const InitialState& other) const;

  // Fills fp32 `to` with the unit's elements from `first` on. Padding is zero. Only a checkpoint
  // has parts other than the master.
  void read(int unit, optim::StatePart part, int64_t first, Buffer to) const;
  TensorReader masters() const;

  // Of `preface` and the start of every tensor, so it tells most other models apart at once. It is
  // part of the checkpoint format: the same content must always give the same one.
  std::string checksum(std::string preface = "") const;
  // Reads one of `shares` parts of the weights on several threads, for its part of a WeightDigest.
  uint64_t digest(int share = 0, int shares = 1, const Progress& progress = {}) const;

 private:
  using Source =
      std::function<void(const plan::NamedTensor&, optim::StatePart, int64_t first, Buffer to)>;

  InitialState(TensorMap tensors, Source source)
      : tensors_(std::move(tensors)), source_(std::move(source)) {}

  TensorMap tensors_;
  Source source_;
};

// Whether a Hugging Face folder holds a head that is no copy of the tensor `embedding`.
bool has_own_head(const std::filesystem::path& folder, const std::string& embedding,
                  const Wrapper& wrapper);

}  // namespace sluice::checkpoint
