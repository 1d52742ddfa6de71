#include "src/formats/packed_tensor.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "sluice/core/numeric.h"

namespace sluice::formats {
namespace {

int64_t values_in(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

// Where the values that are packed together begin and end, around value `at`.
std::pair<int64_t, int64_t> band_around(Packing packing, const std::vector<int64_t>& shape,
                                        int64_t at, int64_t wanted_end) {
  constexpr int64_t kFitsInCache = 64 * kKiB;
  if (packing != Packing::kFp8) return {at, std::min(wanted_end, at + kFitsInCache)};
  const int64_t matrix = shape.end()[-2] * shape.back();
  const int64_t band = kFp8ScaleRows * shape.back();
  const int64_t begin = at - (at % matrix % band);
  return {begin, std::min(begin + band, round_up(at + 1, matrix))};
}

}  // namespace

bool PackedTensor::suits(Packing packing, const std::vector<int64_t>& shape) {
  if (shape.size() < 2) return false;
  const int64_t run = packing == Packing::kFp8 ? shape.back() : shape.end()[-2] * shape.back();
  return run % kBlockValues == 0;
}

PackedTensor PackedTensor::rounding(Packing packing, std::vector<int64_t> shape, ReadRange values) {
  const auto read = [packing, shape, values = std::move(values)](int64_t first, Buffer to) {
    const int64_t begin = first * kBlockValues;
    const int64_t end = begin + (to.bytes() / block_bytes(packing) * kBlockValues);
    std::vector<float> exact;
    std::vector<std::byte> packed;
    for (int64_t at = begin; at < end;) {
      const auto [from, until] = band_around(packing, shape, at, end);
      exact.resize(until - from);
      packed.resize(packed_bytes(packing, until - from));
      values(from, {exact.data(), until - from, DType::kFp32});
      pack(packing, {exact.data(), until - from, DType::kFp32}, shape.back(),
           {packed.data(), std::ssize(packed)});
      std::memcpy(to.as<std::byte>() + packed_bytes(packing, at - begin),
                  &packed[packed_bytes(packing, at - from)],
                  packed_bytes(packing, std::min(until, end) - at));
      at = until;
    }
  };
  return {packing, std::move(shape), read};
}

PackedTensor PackedTensor::joining(std::vector<PackedTensor> parts, std::vector<int64_t> shape) {
  const Packing packing = parts.at(0).packing;
  const auto read = [parts = std::move(parts), size = block_bytes(packing)](int64_t first,
                                                                            Buffer to) {
    const int64_t each = parts[0].blocks();
    for (int64_t at = first, end = first + (to.bytes() / size); at < end;) {
      const int64_t count = std::min(each - (at % each), end - at);
      parts[at / each].read_blocks(at % each, to.slice((at - first) * size, count * size));
      at += count;
    }
  };
  return {packing, std::move(shape), read};
}

int64_t PackedTensor::blocks() const { return ceil_div(values_in(shape), kBlockValues); }

void Expander::read(const PackedTensor& tensor, int64_t first, Buffer to) const {
  if (tensor.packing == Packing::kMxfp4) return read_transposed(tensor, first, to);
  const int64_t skipped = first % kBlockValues;
  std::vector<float> values(round_up(skipped + to.elements, kBlockValues));
  std::vector<std::byte> memory(packed_bytes(tensor.packing, std::ssize(values)));
  const Buffer blocks{memory.data(), std::ssize(memory)};
  tensor.read_blocks(first / kBlockValues, blocks);
  expand(tensor.packing, blocks, {values.data(), std::ssize(values), DType::kFp32});
  std::copy_n(values.begin() + skipped, to.elements, to.as<float>());
}

// Column by column, since a column's values lie together.
void Expander::read_transposed(const PackedTensor& tensor, int64_t first, Buffer to) const {
  const CodeTable& table = code_table(tensor.packing);
  const int64_t rows = tensor.shape.end()[-2];
  const int64_t columns = tensor.shape.back();
  const int64_t size = rows * columns;
  for (int64_t at = first, end = first + to.elements; at < end; at = round_up(at + 1, size)) {
    const int64_t from = at % size;
    const int64_t skipped = (at - from) % kBlockValues;
    const auto matrix = matrices_.get({&tensor, at / size}, [&] {
      std::vector<Mxfp4Block> blocks(ceil_div(skipped + size, kBlockValues));
      tensor.read_blocks((at - from) / kBlockValues,
                         {blocks.data(), std::ssize(blocks) * block_bytes(tensor.packing)});
      return blocks;
    });
    const int64_t until = std::min(size, from + end - at);
    float* values = to.as<float>() + (at - first);
    for (int64_t top = from; top < std::min(from + columns, until); ++top) {
      int64_t place = skipped + (top % columns * rows) + (top / columns);
      for (int64_t element = top; element < until; element += columns, ++place) {
        const Mxfp4Block& block = (*matrix)[place / kBlockValues];
        const auto i = static_cast<int>(place % kBlockValues);
        values[element - from] = table[block.code(i)] * block.scale(i);
      }
    }
  }
}

}  // namespace sluice::formats
