#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sluice/core/random.h"
#include "src/checkpoint/adapter.h"
#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/file_layout.h"
#include "src/checkpoint/tensor_map.h"
#include "src/formats/packed_tensor.h"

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
                                  const FileLayout& file_layout);
  static InitialState from_checkpoint(const TensorMap& tensors,
                                      const std::shared_ptr<const Checkpoint>& checkpoint);
  static InitialState from_reader(const TensorMap& tensors, TensorReader read);

  InitialState merged_with(Adapter adapter) const;
  // With the tensors of packed units rounded to their format, unless they have come in it.
  InitialState quantized() const;
  // For a model with more tokens. Each new row is the mean of the old ones, as in transformers, so
  // that a new token is at first no likelier than the average one.
  InitialState grown_to(const TensorMap& larger) const;
  // What a LoRA run on this model begins with: the matrices that `saved` has, random ones for the
  // rest, and this model's own rows of the trained `tokens` and modules that are trained whole.
  InitialState new_adapters(const TensorMap& adapters, RandomKey key, std::vector<int64_t> tokens,
                            SavedAdapter saved = {}) const;
  // The same tensors, in another layout of the model.
  InitialState laid_out_as(const TensorMap& tensors) const { return {tensors, source_, packed_}; }
  // This state, and that of the model's other units.
  InitialState beside(const InitialState& other) const;

  // Fills fp32 `to` with the unit's elements from `first` on, or with a packed unit's bytes once
  // this is quantized(). Padding is zero. Only a checkpoint has parts other than the master.
  void read(int unit, optim::StatePart part, int64_t first, Buffer to) const;
  // How a tensor comes, if that is as whole blocks.
  std::optional<formats::Packing> packing_of(const std::string& name) const;
  bool has_packed_tensors() const { return !packed_.empty(); }
  TensorReader masters() const;

  // Of `preface` and the start of every tensor, so it tells most other models apart at once. It is
  // part of the checkpoint format: the same content must always give the same one.
  std::string checksum(std::string preface = "") const;
  // Reads one of `shares` parts of the weights on several threads, for its part of a WeightDigest.
  // That takes a packed tensor by its blocks.
  uint64_t digest(int share = 0, int shares = 1, const Progress& progress = {}) const;

 private:
  using Source =
      std::function<void(const plan::NamedTensor&, optim::StatePart, int64_t first, Buffer to)>;

  using PackedTensors = std::map<std::string, std::shared_ptr<const formats::PackedTensor>>;

  InitialState(TensorMap tensors, Source source, PackedTensors packed = {})
      : tensors_(std::move(tensors)), source_(std::move(source)), packed_(std::move(packed)) {}
  void read_packed(int unit, int64_t first, Buffer to) const;

  TensorMap tensors_;
  Source source_;
  PackedTensors packed_;  // the source gives these tensors' values too
};

}  // namespace sluice::checkpoint
