// A thread expands eight values at a time, whose codes are one or two words.
#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {
namespace {

constexpr int kRun = 8;
constexpr int kRunsPerThread = 8;  // which pay for bringing in the table
static_assert(formats::CodeTable::kSize == kBlock);

template <class Block, class T>
__global__ void expand_kernel(const __grid_constant__ formats::CodeTable codes, int64_t runs,
                              const Block* __restrict__ blocks, FloatPack<T, kRun>* values) {
  constexpr int kRunsPerBlock = formats::kBlockValues / kRun;
  constexpr int kWords = Block::kBits / 4;
  constexpr int kCodesPerWord = kRun / kWords;
  __shared__ float table[1 << Block::kBits];
  if (threadIdx.x < (1 << Block::kBits)) table[threadIdx.x] = codes.values[threadIdx.x];
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kRunsPerThread; ++turn) {
    const int64_t run = (int64_t{blockIdx.x} * kRunsPerThread + turn) * kBlock + threadIdx.x;
    if (run >= runs) return;
    const Block& block = blocks[run / kRunsPerBlock];
    const int within = run % kRunsPerBlock;
    const auto* words = reinterpret_cast<const uint32_t*>(block.codes) + within * kWords;
    const float scale = block.scale(within * kRun);
    FloatPack<T, kRun> result;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const uint32_t code = words[j / kCodesPerWord] >> (j % kCodesPerWord * Block::kBits);
      result.set(j, table[code % (1 << Block::kBits)] * scale);
    }
    values[run] = result;
  }
}

template <class T>
void expand_to(formats::Packing packing, Buffer blocks, Buffer values) {
  const int64_t runs = values.elements / kRun;
  const auto grid = narrow<unsigned>(ceil_div(runs, kRunsPerThread * kBlock));
  formats::with_block_type(packing, [&](auto block) {
    expand_kernel<<<grid, kBlock, 0, current_stream()>>>(formats::code_table(packing), runs,
                                                         blocks.as<const decltype(block)>(),
                                                         values.as<FloatPack<T, kRun>>());
  });
}

}  // namespace

void expand(formats::Packing packing, Buffer blocks, Buffer values) {
  if (values.dtype == DType::kBf16) expand_to<__nv_bfloat16>(packing, blocks, values);
  if (values.dtype == DType::kFp16) expand_to<__half>(packing, blocks, values);
  if (values.dtype == DType::kFp32) expand_to<float>(packing, blocks, values);
  check_launch("expanding weights");
}

}  // namespace sluice::kernels::cuda
