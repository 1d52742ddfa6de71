#include "src/formats/safetensors.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/formats/signature.h"

namespace sluice::formats {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

// Unlike core's Json, this finds keys in logarithmic time, and a header can have very many.
using SortedJson = nlohmann::json;

constexpr int64_t kLengthBytes = 8;  // the header's length comes first
constexpr int64_t kMaxHeaderBytes = 16 * kMiB;
constexpr int64_t kConversionElements = 256 * kKiB;
constexpr const char* kMetadataKey = "__metadata__";

// In the order of DType.
constexpr std::array<std::string_view, 8> kStoredTypes{"F32", "BF16", "F16", "F64",
                                                       "I16", "I32",  "I64", "U8"};

std::optional<DType> dtype_of(std::string_view stored_type) {
  const auto* found = std::ranges::find(kStoredTypes, stored_type);
  if (found == kStoredTypes.end()) return std::nullopt;
  return static_cast<DType>(found - kStoredTypes.begin());
}

bool is_convertible(DType dtype) {
  return dtype == DType::kFp32 || dtype == DType::kBf16 || dtype == DType::kFp16;
}

template <class... Parts>
[[noreturn]] void refuse(const File& file, const Parts&... cause) {
  throw InputError("the file ", file.path(), " is not valid safetensors: ", cause...);
}

[[noreturn]] void refuse_truncated(const File& file, int64_t expected_bytes) {
  throw InputError("the file ", file.path(), " is truncated: it has ", format_count(file.size()),
                   " bytes, and needs at least ", format_count(expected_bytes),
                   ". Download or copy it again");
}

std::string read_header_text(const File& file) {
  const std::string head = read_head(file);
  // A true header's length can begin like any short signature, but it is followed by a brace.
  if (std::ssize(head) > kLengthBytes && head[kLengthBytes] != '{') {
    const std::optional<Signature> other = recognize(head);
    if (!other) refuse(file, "it does not start with a header");
    refuse(file, "it is ", other->what, other->remedy.empty() ? "" : ". ", other->remedy);
  }
  if (file.size() <= kLengthBytes) refuse_truncated(file, kLengthBytes + 2);

  uint64_t length = 0;
  file.read(0, {&length, kLengthBytes});
  if (length > kMaxHeaderBytes) {
    refuse(file, "its header claims ", length, " bytes; the limit is ",
           format_bytes(kMaxHeaderBytes));
  }
  const int64_t end = kLengthBytes + narrow<int64_t>(length);
  if (end > file.size()) refuse_truncated(file, end);
  std::string text(length, '\0');
  file.read(kLengthBytes, {text.data(), std::ssize(text)});
  return text;
}

// The list under `key`, if it holds only integers from 0 to 2^62, which leaves room for sums.
std::optional<std::vector<int64_t>> sizes_at(const SortedJson& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const SortedJson& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > uint64_t{1} << 62U) {
      return std::nullopt;
    }
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;

  friend auto operator<=>(const ByteRange&, const ByteRange&) = default;
};

std::pair<StoredTensor, ByteRange> parse_entry(const File& file, const std::string& name,
                                               const SortedJson& entry, int64_t data_start) {
  const auto shape = sizes_at(entry, "shape");
  const auto offsets = sizes_at(entry, "data_offsets");
  const auto type = entry.find("dtype");
  if (!shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back() ||
      type == entry.end() || !type->is_string()) {
    refuse(file, "the tensor ", name, " lacks a valid dtype, shape or data_offsets");
  }
  const ByteRange range{data_start + offsets->front(), data_start + offsets->back()};
  const auto stored_type = type->get<std::string>();
  StoredTensor tensor{stored_type, dtype_of(stored_type), *shape, range.begin,
                      range.end - range.begin};

  int64_t bytes = tensor.dtype ? size_of(*tensor.dtype) : 1;
  for (const int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) {
      refuse(file, "the shape of ", name, " has more than 2^63 bytes");
    }
  }
  if (tensor.dtype && bytes != range.end - range.begin) {
    refuse(file, "the tensor ", name, " has ", format_count(range.end - range.begin),
           " bytes, and its shape and type need ", format_count(bytes));
  }
  return {std::move(tensor), range};
}

std::map<std::string, std::string> parse_metadata(const File& file, const SortedJson& entry) {
  if (entry.is_null()) return {};
  if (!entry.is_object() || !std::ranges::all_of(entry, &SortedJson::is_string)) {
    refuse(file, "its metadata is not an object of strings");
  }
  return entry.get<std::map<std::string, std::string>>();
}

// The format demands that the tensors cover the rest of the file, each byte once.
void check_coverage(const File& file, std::vector<ByteRange> ranges, int64_t data_start) {
  std::ranges::sort(ranges);
  int64_t end = data_start;
  for (const ByteRange& range : ranges) {
    if (range.begin != end) refuse(file, "its tensors overlap or leave a gap at byte ", end);
    end = range.end;
  }
  if (end > file.size()) refuse_truncated(file, end);
  if (end < file.size()) {
    refuse(file, format_count(file.size() - end), " bytes follow its last tensor");
  }
}

// Elements of one tensor as they lie in the file.
struct Extent {
  int64_t offset = 0;
  DType dtype = DType::kByte;
};

Extent locate(const File& file, const std::map<std::string, StoredTensor>& tensors,
              const std::string& name, int64_t first, Buffer memory) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw InputError("the file ", file.path(), " has no tensor ", name);
  const StoredTensor& tensor = found->second;
  if (!tensor.dtype || (*tensor.dtype != memory.dtype &&
                        !(is_convertible(*tensor.dtype) && is_convertible(memory.dtype)))) {
    throw InputError("the tensor ", name, " in ", file.path(), " is stored as ", tensor.stored_type,
                     ", which cannot be converted to ", name_of(memory.dtype));
  }
  check(first >= 0 && memory.elements <= tensor.elements() - first, memory.elements,
        " elements from ", first, " on overrun ", name, ", which has ", tensor.elements());
  return {tensor.offset + (first * size_of(*tensor.dtype)), *tensor.dtype};
}

// Threads read a tensor in small pieces and work on each, so the kernel's own read-ahead would
// leave the disk idle. A read that reaches a multiple of the stride asks for the stride after the
// next.
void read_ahead(const File& file, int64_t offset, int64_t bytes) {
  constexpr int64_t kStride = 4 * kMiB;
  constexpr int64_t kMostInOneHint = 128 * kKiB;  // the kernel may ignore the rest
  for (int64_t reached = round_up(offset + 1, kStride); reached <= offset + bytes;
       reached += kStride) {
    for (int64_t at = reached + kStride; at < reached + (2 * kStride); at += kMostInOneHint) {
      posix_fadvise(file.descriptor(), at, kMostInOneHint, POSIX_FADV_WILLNEED);
    }
  }
}

// Calls `transfer(offset, stored, part)` for consecutive parts of `memory`, where `stored` is
// scratch space for that part in the file's type. Its small size is what bounds memory.
template <class Transfer>
void in_converted_parts(Extent extent, Buffer memory, Transfer transfer) {
  const int64_t element_bytes = size_of(extent.dtype);
  std::vector<std::byte> scratch(std::min(memory.elements, kConversionElements) * element_bytes);
  for (int64_t done = 0; done < memory.elements; done += kConversionElements) {
    const int64_t count = std::min(memory.elements - done, kConversionElements);
    transfer(extent.offset + (done * element_bytes), Buffer{scratch.data(), count, extent.dtype},
             memory.slice(done, count));
  }
}

}  // namespace

int64_t StoredTensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int64_t TensorSpec::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), size_of(dtype), std::multiplies());
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path)
    : file_(path, File::Mode::kRead) {
  const std::string text = read_header_text(file_);
  const SortedJson header = SortedJson::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) refuse(file_, "its header is not a JSON object");

  const int64_t data_start = kLengthBytes + std::ssize(text);
  std::vector<ByteRange> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) {
      metadata_ = parse_metadata(file_, entry);
      continue;
    }
    auto [tensor, range] = parse_entry(file_, name, entry, data_start);
    tensors_.emplace(name, std::move(tensor));
    ranges.push_back(range);
  }
  check_coverage(file_, std::move(ranges), data_start);
}

void SafetensorsReader::read(const std::string& name, int64_t first, Buffer to) const {
  const Extent extent = locate(file_, tensors_, name, first, to);
  read_ahead(file_, extent.offset, to.elements * size_of(extent.dtype));
  if (extent.dtype == to.dtype) {
    file_.read(extent.offset, to);
    return;
  }
  in_converted_parts(extent, to, [this](int64_t offset, Buffer stored, Buffer part) {
    file_.read(offset, stored);
    convert(part, stored);
  });
}

void SafetensorsReader::read_bytes(const std::string& name, int64_t first, Buffer to) const {
  const StoredTensor& tensor = tensors_.at(name);
  check(first >= 0 && to.bytes() <= tensor.bytes - first, "a read overruns ", name);
  read_ahead(file_, tensor.offset + first, to.bytes());
  file_.read(tensor.offset + first, to);
}

SafetensorsHeader::SafetensorsHeader(const std::vector<TensorSpec>& specs,
                                     const std::map<std::string, std::string>& metadata) {
  // Gaps are forbidden, so only putting wider types first aligns every tensor for mapping.
  std::vector<TensorSpec> ordered = specs;
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const TensorSpec& spec) { return size_of(spec.dtype); });

  SortedJson header = SortedJson::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  int64_t data_bytes = 0;
  for (const TensorSpec& spec : ordered) {
    check(!header.contains(spec.name), "the tensor ", spec.name, " is listed twice");
    const std::string type(kStoredTypes.at(static_cast<size_t>(spec.dtype)));
    header[spec.name] = {{"dtype", type},
                         {"shape", spec.shape},
                         {"data_offsets", {data_bytes, data_bytes + spec.bytes()}}};
    tensors[spec.name] = {type, spec.dtype, spec.shape, data_bytes, spec.bytes()};
    data_bytes += spec.bytes();
  }

  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), kLengthBytes);
  check(length <= kMaxHeaderBytes, "a header of ", length, " bytes could not be read back");
  text.resize(length, ' ');
  const auto length_bytes = std::bit_cast<std::array<char, kLengthBytes>>(length);
  bytes = std::string(length_bytes.begin(), length_bytes.end()) + text;
  for (auto& [name, tensor] : tensors) tensor.offset += std::ssize(bytes);
  file_bytes = std::ssize(bytes) + data_bytes;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     const std::vector<TensorSpec>& tensors,
                                     const std::map<std::string, std::string>& metadata)
    : file_(path, File::Mode::kReplace) {
  SafetensorsHeader header(tensors, metadata);
  file_.write(0, header.bytes);
  tensors_ = std::move(header.tensors);
  std::error_code failure;
  std::filesystem::resize_file(path, header.file_bytes, failure);
  if (failure) throw Error("cannot write ", path, ": ", failure.message());
}

void SafetensorsWriter::write(const std::string& name, int64_t first, Buffer from) const {
  const Extent extent = locate(file_, tensors_, name, first, from);
  if (extent.dtype == from.dtype) {
    file_.write(extent.offset, from);
    return;
  }
  in_converted_parts(extent, from, [this](int64_t offset, Buffer stored, Buffer part) {
    convert(stored, part);
    file_.write(offset, stored);
  });
}

}  // namespace sluice::formats
