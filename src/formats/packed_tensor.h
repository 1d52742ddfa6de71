// A quantized tensor, read a range at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "core/recent.h"
#include "src/formats/packing.h"

namespace sluice::formats {

// Fills `to` from element `first` on.
using ReadRange = std::function<void(int64_t first, Buffer to)>;

// Thread safe.
struct PackedTensor {
  // Whether a tensor of this shape is whole blocks, each with scales of its own.
  static bool suits(Packing packing, const std::vector<int64_t>& shape);
  // Quantizes fp32 `values` as they are asked for. MXFP4 takes them in the order of its blocks.
  static PackedTensor rounding(Packing packing, std::vector<int64_t> shape, ReadRange values);
  // These tensors end to end. They all suit one packing.
  static PackedTensor joining(std::vector<PackedTensor> parts, std::vector<int64_t> shape);

  int64_t blocks() const;

  Packing packing = Packing::kNf4;
  std::vector<int64_t> shape;  // the last two are a matrix's
  // Fills whole blocks, from block `first` on. The tensor may end within its last one.
  ReadRange read_blocks;
};

// Reads packed tensors as fp32, in the order of their shapes. Thread safe.
//
// A few rows of an MXFP4 matrix have values in most of its blocks. So it keeps the last matrices.
class Expander {
 public:
  // `tensor` must stay where it is for as long as this lives.
  void read(const PackedTensor& tensor, int64_t first, Buffer to) const;

 private:
  void read_transposed(const PackedTensor& tensor, int64_t first, Buffer to) const;

  mutable Recent<std::pair<const PackedTensor*, int64_t>, std::vector<Mxfp4Block>> matrices_{8};
};

}  // namespace sluice::formats
