#include <vector>

#include "src/formats/safetensors.h"
#include "tests/fuzz/target.h"

void sluice::parse(std::string_view input) {
  const formats::SafetensorsReader reader(as_file(input));
  for (const auto& [name, tensor] : reader.tensors()) {
    const int64_t elements = tensor.elements();
    if (!tensor.dtype) continue;
    check(elements <= std::ssize(input), name, " is larger than its file");
    std::vector<double> memory(elements);  // no type is wider
    // An accepted header has promised that every tensor is there.
    must_succeed([&] { reader.read(name, 0, {memory.data(), elements, *tensor.dtype}); });
    if (tensor.dtype == DType::kBf16 || tensor.dtype == DType::kFp16) {
      must_succeed([&] { reader.read(name, 0, {memory.data(), elements, DType::kFp32}); });
    }
  }
}
