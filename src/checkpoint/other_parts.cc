#include "src/checkpoint/other_parts.h"

#include <algorithm>
#include <cstddef>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/checkpoint/directory.h"

namespace sluice::checkpoint {
namespace {

constexpr const char* kOtherPartsFolder = "other_parts";  // in a checkpoint

}  // namespace

OtherParts::OtherParts(FileLayout file_layout, const std::optional<std::filesystem::path>& folder)
    : file_layout_(std::move(file_layout)) {
  if (file_layout_.other_parts.empty() || !folder) return;
  const std::filesystem::path holder =
      find_checkpoint(*folder) ? *folder / kOtherPartsFolder : *folder;
  if (!formats::has_model_weights(holder)) return;
  files_ = std::make_shared<const formats::ModelWeights>(holder);
  for (const std::string& stored : files_->names()) {
    const std::optional<std::string> name = file_layout_.name_in_other_parts(stored);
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
