#include "src/checkpoint/file_layout.h"

#include <string_view>

#include "sluice/core/text.h"
#include "src/checkpoint/lora_config.h"

namespace sluice::checkpoint {

std::string FileLayout::stored_name(const std::string& name) const {
  for (const auto& [in_modules, in_files] : renamed) {
    if (name.starts_with(in_modules)) return in_files + name.substr(in_modules.size());
  }
  constexpr std::string_view kBlock = ".mlp.";
  const size_t at = name.find(kBlock);
  if (!experts || at == std::string::npos) return name;
  return str(name.substr(0, at), ".", experts->block, ".", name.substr(at + kBlock.size()));
}

std::string FileLayout::module_name(const std::string& stored) const {
  for (const auto& [in_modules, in_files] : renamed) {
    if (stored.starts_with(in_files)) return in_modules + stored.substr(in_files.size());
  }
  return stored;
}

std::optional<std::string> FileLayout::name_in_other_parts(const std::string& stored) const {
  // Some versions of transformers saved the modules' own names.
  const std::string name =
      stored.starts_with("model.") ? stored.substr(stored.find('.') + 1) : stored;
  const bool is_theirs = std::ranges::count(other_parts, name.substr(0, name.find('.'))) > 0;
  return is_theirs ? std::optional(name) : std::nullopt;
}

std::vector<formats::TensorSpec> FileLayout::stored_parts(formats::TensorSpec tensor) const {
  tensor.name = stored_name(tensor.name);
  if (!experts || tensor.shape.size() != 3) return {std::move(tensor)};
  const std::vector<std::string> names = tensor.name.ends_with(kExpertsUp)
                                             ? std::vector{experts->gate, experts->up}
                                             : std::vector{experts->down};
  const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
  std::vector<formats::TensorSpec> parts;
  for (int64_t expert = 0; expert < tensor.shape[0]; ++expert) {
    for (const std::string& name : names) {
      parts.push_back({str(module, ".", expert, ".", name, ".weight"),
                       tensor.dtype,
                       {tensor.shape[1] / std::ssize(names), tensor.shape[2]}});
    }
  }
  return parts;
}

}  // namespace sluice::checkpoint
