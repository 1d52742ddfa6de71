#include "src/checkpoint/wrapper.h"

#include <algorithm>
#include <cstddef>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/checkpoint/directory.h"

namespace sluice::checkpoint {
namespace {

constexpr const char* kOtherPartsFolder = "other_parts";  // in a checkpoint

}  // namespace

std::string Wrapper::stored_name(const std::string& name) const {
  for (const auto& [in_modules, in_files] : renamed) {
    if (name.starts_with(in_modules)) return in_files + name.substr(in_modules.size());
  }
  return name;
}

std::string Wrapper::module_name(const std::string& stored) const {
  for (const auto& [in_modules, in_files] : renamed) {
    if (stored.starts_with(in_files)) return in_modules + stored.substr(in_files.size());
  }
  return stored;
}

std::optional<std::string> Wrapper::name_in_other_parts(const std::string& stored) const {
  // Some versions of transformers saved the modules' own names.
  const std::string name =
      stored.starts_with("model.") ? stored.substr(stored.find('.') + 1) : stored;
  const bool is_theirs = std::ranges::count(other_parts, name.substr(0, name.find('.'))) > 0;
  return is_theirs ? std::optional(name) : std::nullopt;
}

OtherParts::OtherParts(Wrapper wrapper, const std::optional<std::filesystem::path>& folder)
    : wrapper_(std::move(wrapper)) {
  if (wrapper_.other_parts.empty() || !folder) return;
  const std::filesystem::path holder =
      find_checkpoint(*folder) ? *folder / kOtherPartsFolder : *folder;
  if (!formats::has_model_weights(holder)) return;
  files_ = std::make_shared<const formats::WeightReader>(holder);
  for (const std::string& stored : files_->names()) {
    const std::optional<std::string> name = wrapper_.name_in_other_parts(stored);
    if (!name) continue;
    const formats::StoredTensor& tensor = *files_->find(stored);
    if (!tensor.dtype) {
      throw InputError(
          stored, " in ", holder, " is stored as ", tensor.stored_type,
          ", which Sluice cannot copy to the export. Use a model that is not quantized");
    }
    tensors_.push_back({*name, *tensor.dtype, tensor.shape});
    stored_names_.push_back(stored);
  }
}

int64_t OtherParts::bytes() const {
  int64_t sum = 0;
  for (const formats::TensorSpec& tensor : tensors_) sum += tensor.bytes();
  return sum;
}

void OtherParts::copy_to(const formats::WeightWriter& files, const Progress& progress) const {
  std::vector<std::byte> memory(tensors_.empty() ? 0 : 4 * kMiB);
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const formats::TensorSpec& tensor = tensors_[i];
    const int64_t elements = tensor.bytes() / size_of(tensor.dtype);
    const int64_t most = std::ssize(memory) / size_of(tensor.dtype);
    for (int64_t first = 0; first < elements; first += most) {
      if (progress) progress();
      const Buffer piece{memory.data(), std::min(most, elements - first), tensor.dtype};
      files_->read(stored_names_[i], first, piece);
      files.write(tensor.name, first, piece);
    }
  }
}

void OtherParts::add_to_checkpoint(const std::filesystem::path& folder,
                                   const Progress& progress) const {
  if (tensors_.empty()) return;
  std::filesystem::create_directory(folder / kOtherPartsFolder);
  const formats::WeightWriter files(folder / kOtherPartsFolder, tensors_);
  copy_to(files, progress);
  files.sync();
}

}  // namespace sluice::checkpoint
