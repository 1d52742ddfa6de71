#include "src/generate/decode_loop.h"

#include <algorithm>
#include <bit>

#include <ATen/ops/stack.h>

#include "src/kernels/tensor.h"
#include "src/plan/memory.h"

namespace sluice::generate {

// So zeros describe a row that only fills up a bucket.
static_assert(nn::KeyValueCache::kSparePage == 0);

DecodeLoop::DecodeLoop(runtime::ModelRunner& runner, nn::KeyValueCache& cache, int64_t sequences,
                       int64_t length)
    : decoder_(*runner.decoder()),
      driver_(runner.runtime().driver()),
      cache_(cache),
      length_(length),
      logits_(decoder_.head().new_logits(runner.layout(), sequences,
                                         runner.runtime().store().device())),
      inputs_(logits_.new_empty({kInputs, sequences}, at::kInt)),
      table_(inputs_.new_empty({sequences, ceil_div(length, kPageTokens)})) {
  if (decoder_.decodes_without_host(logits_.device()))
    graphs_.emplace(plan::graph_pool_bytes(runner.layout(), runner.runtime().plan()));
}

std::vector<int32_t> DecodeLoop::run(std::span<const nn::Continuation> parts,
                                     const runtime::Draw& draw) {
  const int64_t count = std::ssize(parts);
  const int64_t rows = bucket_of(count);
  const at::Tensor uniform = draw.uniform.view({count, -1}).t().contiguous();
  const at::Tensor inputs = inputs_by_step(parts, uniform.size(0));
  fill_table(parts, rows);

  const auto compute = [&] { compute_logits(rows); };
  std::vector<at::Tensor> drawn;
  for (int64_t step = 0; step < inputs.size(0); ++step) {
    inputs_.copy_(inputs[step]);
    if (step > 0) inputs_[kTokens].narrow(0, 0, count).copy_(drawn.back().clamp_min(0));
    graphs_ ? graphs_->run(rows, compute) : compute();
    drawn.push_back(
        decoder_.head().sample(logits_.narrow(0, 0, count), draw.sampling, uniform[step]));
  }
  return kernels::download<int32_t>(at::stack(drawn, 1));
}

// Up to a hundred rows or so, a step costs what reading the weights does, so buckets can be wide.
int64_t DecodeLoop::bucket_of(int64_t sequences) const {
  if (!graphs_) return sequences;
  constexpr int64_t kFewest = 8;
  constexpr int64_t kWidest = 64;
  const auto doubled = narrow<int64_t>(std::bit_ceil(narrow<uint64_t>(sequences)));
  return std::min({std::max(doubled, kFewest), round_up(sequences, kWidest), table_.size(0)});
}

void DecodeLoop::fill_table(std::span<const nn::Continuation> parts, int64_t rows) const {
  const int64_t width = table_.size(1);
  std::vector<int32_t> table(rows * width);
  for (int64_t row = 0; row < std::ssize(parts); ++row)
    std::ranges::copy(parts[row].pages, table.begin() + (row * width));
  table_.narrow(0, 0, rows).copy_(kernels::upload(table, at::kCPU).view({rows, width}));
}

at::Tensor DecodeLoop::inputs_by_step(std::span<const nn::Continuation> parts,
                                      int64_t steps) const {
  const at::Tensor all =
      inputs_.new_zeros({steps, kInputs, inputs_.size(1)}, inputs_.options().device(at::kCPU));
  auto values = all.accessor<int32_t, 3>();
  for (int64_t row = 0; row < std::ssize(parts); ++row) {
    const nn::Continuation& part = parts[row];
    const int64_t last = std::min(std::ssize(part.pages) * kPageTokens, length_) - 1;
    values[0][kTokens][row] = part.tokens[0];
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t position = std::min(part.position + step, last);
      values[step][kPositions][row] = narrow<int32_t>(position);
      values[step][kPlaces][row] = kernels::place_in_cache(part.pages, position);
    }
  }
  return all.to(inputs_.device());
}

void DecodeLoop::compute_logits(int64_t rows) const {
  const at::Tensor inputs = inputs_.narrow(1, 0, rows);
  const nn::MicroBatch batch(inputs[kTokens], {table_.narrow(0, 0, rows), inputs[kPositions]},
                             inputs[kPlaces], cache_);
  nn::DecoderPass pass(decoder_, {batch}, [&](const nn::Call& call, const at::Tensor& input) {
    decoder_.head().compute_logits(call, input, logits_.narrow(0, 0, rows));
    return at::Tensor();
  });
  driver_.evaluate(pass, /*sweeps=*/1);
}

}  // namespace sluice::generate
