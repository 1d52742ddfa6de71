#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "src/kernels/graphs.h"
#include "src/runtime/model_runner.h"

namespace sluice::generate {

// Draws several tokens for each of some sequences, and waits for the device only once.
//
// Each token goes from the sampler to the next step's input on the device. All else that a step
// reads is known beforehand, and lies in fixed buffers. So on a GPU the step is a CUDA graph, one
// for each bucket of batch sizes.
//
// It needs native layers whose weights stay gathered while it lives. Make it and run it within the
// store's compute scope.
class DecodeLoop {
 public:
  // For up to `sequences` at once, each of up to `length` tokens.
  DecodeLoop(runtime::ModelRunner& runner, nn::KeyValueCache& cache, int64_t sequences,
             int64_t length);

  // Each part is its sequence's last token, and has pages for as many steps as it will take. One
  // that ends earlier gets tokens that mean nothing. They are by sequence, and within that by step.
  std::vector<int32_t> run(std::span<const nn::Continuation> parts, const runtime::Draw& draw);

 private:
  enum Input : uint8_t { kTokens, kPositions, kPlaces, kInputs };

  int64_t bucket_of(int64_t sequences) const;
  void fill_table(std::span<const nn::Continuation> parts, int64_t rows) const;
  at::Tensor inputs_by_step(std::span<const nn::Continuation> parts, int64_t steps) const;
  void compute_logits(int64_t rows) const;

  const nn::Decoder& decoder_;
  engine::ScheduleDriver& driver_;
  nn::KeyValueCache& cache_;
  int64_t length_;
  at::Tensor logits_;
  at::Tensor inputs_;  // [kInputs, sequences]
  at::Tensor table_;   // as in kernels::Pages
  std::optional<kernels::Graphs> graphs_;
};

}  // namespace sluice::generate
