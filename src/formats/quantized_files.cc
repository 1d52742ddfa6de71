#include "src/formats/quantized_files.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>

#include "sluice/core/numeric.h"
#include "src/formats/model_config.h"

namespace sluice::formats {
namespace {

constexpr std::string_view kNf4State = ".quant_state.bitsandbytes__nf4";
constexpr std::string_view kFp8Scales = "_scale_inv";
constexpr std::string_view kMxfp4Codes = "_blocks";

// The tensors of the files whose names begin with one quantized tensor's.
class Parts {
 public:
  Parts(const WeightReader& files, std::string name) : files_(&files), name_(std::move(name)) {}

  template <class... Why>
  void require(bool holds, const Why&... why) const {
    if (holds) return;
    throw InputError("the quantized tensor ", name_, " in ", files_->folder(), " ", why...);
  }

  const StoredTensor& at(std::string_view ending) const {
    const StoredTensor* part = files_->find(str(name_, ending));
    require(part != nullptr, "lacks its part ", name_, ending, ". Download the model again");
    return *part;
  }
  void require_size(std::string_view ending, int64_t elements, int64_t each) const {
    require(at(ending).bytes == elements * each, "has ", at(ending).bytes, " bytes in ", name_,
            ending, "; expected ", elements * each);
  }

  // What lies beyond the part's end is zero.
  std::vector<uint8_t> bytes(std::string_view ending, int64_t first, int64_t count) const {
    std::vector<uint8_t> all(count);
    files_->read_bytes(str(name_, ending), first,
                       {all.data(), std::min(count, at(ending).bytes - first)});
    return all;
  }
  std::vector<float> floats(std::string_view ending, int64_t first, int64_t count) const {
    std::vector<float> all(count);
    files_->read(str(name_, ending), first,
                 {all.data(), std::min(count, at(ending).elements() - first), DType::kFp32});
    return all;
  }

  const std::string& name() const { return name_; }

 private:
  const WeightReader* files_;
  std::string name_;
};

// With their codes filled in from that part.
template <class Block>
std::span<Block> blocks_with_codes(const Parts& parts, std::string_view ending, int64_t first,
                                   Buffer to) {
  constexpr int64_t kEach = sizeof(Block::codes);
  const std::span blocks(to.as<Block>(), to.bytes() / sizeof(Block));
  const std::vector<uint8_t> codes = parts.bytes(ending, first * kEach, std::ssize(blocks) * kEach);
  for (size_t i = 0; i < blocks.size(); ++i) std::memcpy(blocks[i].codes, &codes[i * kEach], kEach);
  return blocks;
}

// bitsandbytes may quantize the scales too, in runs of their own.
struct Nf4Scales {
  std::vector<float> read(const Parts& parts, int64_t first, int64_t count) const {
    if (run == 0) return parts.floats(".absmax", first, count);
    const std::vector<uint8_t> codes = parts.bytes(".absmax", first, count);
    const std::vector<float> table = parts.floats(".nested_quant_map", 0, 256);
    const std::vector<float> outer = parts.floats(".nested_absmax", first / run, (count / run) + 2);
    std::vector<float> scales(count);
    for (int64_t i = 0; i < count; ++i) {
      scales[i] = (table[codes[i]] * outer[((first % run) + i) / run]) + offset;
    }
    return scales;
  }

  int64_t values_each = 0;
  int64_t run = 0;  // 0 if they are plain
  float offset = 0;
};

PackedTensor open_nf4(const Parts& parts) {
  constexpr int64_t kHalf = Nf4Block::kValuesPerScale;
  const std::vector<uint8_t> text =
      parts.bytes(kNf4State, 0, std::min(parts.at(kNf4State).bytes, kMiB));
  const std::string source = str(parts.name(), kNf4State);
  const ModelConfig state(parse_json(std::string(text.begin(), text.end()), source), source);
  const auto size = codec::integer(1, kGiB);
  const std::vector<int64_t> shape = state.need("shape", codec::list_of(size, "a matrix's sizes"));
  const Nf4Scales scales{
      state.need("blocksize", size), state.find("nested_blocksize", size).value_or(0),
      static_cast<float>(state.find("nested_offset", codec::number()).value_or(0))};
  parts.require(shape.size() == 2, "is not a matrix");
  parts.require(scales.values_each % kHalf == 0, "has blocks of ", scales.values_each,
                "; expected a multiple of ", kHalf);
  const int64_t scale_count = ceil_div(shape[0] * shape[1], scales.values_each);
  parts.require_size("", ceil_div(shape[0] * shape[1], 2), 1);
  parts.require_size(".absmax", scale_count, scales.run > 0 ? 1 : 4);
  if (scales.run > 0) {
    parts.require_size(".nested_absmax", ceil_div(scale_count, scales.run), 4);
    parts.require_size(".nested_quant_map", 256, 4);
  }

  return {Packing::kNf4, shape, [parts, scales](int64_t first, Buffer to) {
            const std::span blocks = blocks_with_codes<Nf4Block>(parts, "", first, to);
            const auto scale_of = [&](int64_t half) { return half * kHalf / scales.values_each; };
            const int64_t begin = scale_of(2 * first);
            const std::vector<float> found = scales.read(
                parts, begin, scale_of((2 * (first + std::ssize(blocks))) - 1) + 1 - begin);
            int64_t half = 2 * first;
            for (Nf4Block& block : blocks) {
              for (uint8_t& pair : block.codes) pair = std::rotl(pair, 4);  // its first is high
              for (float& scale : block.scales) scale = found[scale_of(half++) - begin];
            }
          }};
}

PackedTensor open_fp8(const Parts& parts) {
  const StoredTensor& codes = parts.at("");
  const StoredTensor& scales = parts.at(kFp8Scales);
  parts.require(codes.stored_type == "F8_E4M3" && codes.shape.size() >= 2, "is stored as ",
                codes.stored_type, "; expected a matrix of F8_E4M3");
  parts.require_size("", codes.elements(), 1);
  const int64_t rows = codes.shape.end()[-2];
  const int64_t columns = codes.shape.back();
  std::vector<int64_t> grid = codes.shape;
  grid.end()[-2] = ceil_div(rows, kFp8ScaleRows);
  grid.back() = columns / kBlockValues;
  const bool has_one_scale = scales.elements() == 1;
  parts.require(has_one_scale || (scales.shape == grid && columns % kBlockValues == 0), "has [",
                join(scales.shape), "] scales for [", join(codes.shape),
                "] values; expected one, or one for each 128 x 128");

  const int64_t bands = grid.end()[-2];
  const auto scale_of = [=, per_row = grid.back()](int64_t block) -> int64_t {
    if (has_one_scale) return 0;
    const int64_t row = block / per_row;
    return (((row / rows * bands) + (row % rows / kFp8ScaleRows)) * per_row) + (block % per_row);
  };
  return {Packing::kFp8, codes.shape,
          [parts, scale_of, count = scales.elements()](int64_t first, Buffer to) {
            const std::vector<float> all = parts.floats(kFp8Scales, 0, count);
            for (Fp8Block& block : blocks_with_codes<Fp8Block>(parts, "", first, to)) {
              block.scales[0] = all[scale_of(first++)];
            }
          }};
}

// The files have [experts, outputs, groups of inputs, the 16 bytes of a group].
PackedTensor open_mxfp4(const Parts& parts) {
  constexpr int64_t kGroup = Mxfp4Block::kValuesPerScale;
  const std::vector<int64_t>& stored = parts.at(kMxfp4Codes).shape;
  parts.require(stored.size() == 4 && stored[3] == kGroup / 2, "has the shape [", join(stored),
                "]; expected [experts, outputs, inputs / 32, 16]");
  parts.require_size("_scales", stored[0] * stored[1] * stored[2], 1);
  parts.require_size(kMxfp4Codes, parts.at("_scales").bytes, kGroup / 2);
  return {Packing::kMxfp4,
          {stored[0], stored[2] * kGroup, stored[1]},
          [parts](int64_t first, Buffer to) {
            constexpr int64_t kEach = kBlockValues / kGroup;
            const std::span blocks = blocks_with_codes<Mxfp4Block>(parts, kMxfp4Codes, first, to);
            const std::vector<uint8_t> scales =
                parts.bytes("_scales", first * kEach, std::ssize(blocks) * kEach);
            for (size_t i = 0; i < blocks.size(); ++i) {
              std::memcpy(blocks[i].scales, &scales[i * kEach], kEach);
            }
          }};
}

struct Convention {
  std::string_view sign;  // ends the name of a part that only this format has
  PackedTensor (*open)(const Parts& parts);
  std::vector<std::string_view> other_parts;
};

}  // namespace

ModelWeights::ModelWeights(const std::filesystem::path& folder) : files_(folder) {
  const std::array<Convention, 3> conventions{
      {{kNf4State, open_nf4, {".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"}},
       {kFp8Scales, open_fp8, {}},
       {kMxfp4Codes, open_mxfp4, {"_scales"}}}};
  for (const std::string& name : files_.names()) {
    // FP8's scales of activations are for serving.
    if (!name.ends_with("activation_scale")) tensors_[name] = *files_.find(name);
  }
  for (const std::string& part : files_.names()) {
    for (const auto& [sign, open, other_parts] : conventions) {
      if (!part.ends_with(sign)) continue;
      const std::string name = part.substr(0, part.size() - sign.size());
      const PackedTensor& packed = packed_[name] = open({files_, name});
      tensors_[name] = {"BF16", DType::kBf16, packed.shape};
      tensors_.erase(part);
      for (const std::string_view ending : other_parts) tensors_.erase(str(name, ending));
    }
  }
}

std::vector<std::string> ModelWeights::names() const {
  std::vector<std::string> all;
  all.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) all.push_back(name);
  return all;
}

const StoredTensor* ModelWeights::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found != tensors_.end() ? &found->second : nullptr;
}

const PackedTensor* ModelWeights::find_packed(const std::string& name) const {
  const auto found = packed_.find(name);
  return found != packed_.end() ? &found->second : nullptr;
}

void ModelWeights::read(const std::string& name, int64_t first, Buffer to) const {
  const PackedTensor* packed = find_packed(name);
  if (packed == nullptr) return files_.read(name, first, to);
  if (to.dtype == DType::kFp32) return expander_.read(*packed, first, to);
  std::vector<float> memory(to.elements);
  const Buffer exact{memory.data(), to.elements, DType::kFp32};
  expander_.read(*packed, first, exact);
  convert(to, exact);
}

}  // namespace sluice::formats
