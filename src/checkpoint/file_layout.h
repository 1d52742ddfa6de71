#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "src/formats/safetensors.h"

namespace sluice::checkpoint {

// How a model's files differ from transformers' modules, whose names are Sluice's and PEFT's.
struct FileLayout {
  // Where the files have a matrix for each expert, and the modules one tensor for all.
  struct Experts {
    std::string block = "mlp";  // what the files call a layer's `mlp`
    std::string gate = "gate_proj";
    std::string up = "up_proj";
    std::string down = "down_proj";
  };

  // These two are for a text model that lies within a larger one.
  std::vector<std::pair<std::string, std::string>> renamed;  // how names begin in each
  std::vector<std::string> other_parts;                      // their modules
  std::optional<Experts> experts;

  std::string stored_name(const std::string& name) const;
  std::string module_name(const std::string& stored) const;
  // The tensors of the files that make up this one, end to end. They are equally large.
  std::vector<formats::TensorSpec> stored_parts(formats::TensorSpec tensor) const;
  // What an export calls a stored tensor, if it is one of the other parts'.
  std::optional<std::string> name_in_other_parts(const std::string& stored) const;
};

// `range` holds a tensor's elements from `first` on. Calls `visit(one of its stored parts, the
// first element within that, their piece of the range)`.
template <class Visit>
void for_each_part_in(const std::vector<formats::TensorSpec>& parts, int64_t first, Buffer range,
                      Visit visit) {
  const int64_t each = parts.at(0).bytes() / size_of(parts[0].dtype);
  for (int64_t at = first, end = first + range.elements; at < end;) {
    const int64_t count = std::min(each - (at % each), end - at);
    visit(parts.at(at / each), at % each, range.slice(at - first, count));
    at += count;
  }
}

}  // namespace sluice::checkpoint
