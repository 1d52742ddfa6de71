#include "src/checkpoint/model_writer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/checkpoint/finite.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

// transformers also loads adapters by itself, but finds trained tokens only under the name that
// PEFT gives them in memory, and would leave them untrained. So they are saved under that name too.
// A tied head is saved beside its embedding, since PEFT looks for both.
std::vector<std::string> aliases_of(const std::string& name, const AdapterConfig& adapter) {
  const std::vector<std::string>& whole = adapter.lora.train_also;
  if (adapter.ties_head && name == str(kAdapterPrefix, whole.at(0), ".weight"))
    return {str(kAdapterPrefix, kHeadName)};
  if (!name.ends_with(kAdapterTokenRows)) return {};
  std::vector<std::string> names{str(name, kAdapterAliasEnding)};
  if (!adapter.tokens.contains("lm_head") && !adapter.lora.trains_whole("lm_head")) {  // it is tied
    names.push_back(str(kAdapterPrefix, "lm_head", kAdapterTokenRows, kAdapterAliasEnding));
  }
  return names;
}

std::vector<formats::TensorSpec> with_aliases(const std::vector<formats::TensorSpec>& tensors,
                                              const AdapterConfig& adapter) {
  std::vector<formats::TensorSpec> all = tensors;
  for (const auto& [name, dtype, shape] : tensors) {
    for (const std::string& alias : aliases_of(name, adapter)) all.push_back({alias, dtype, shape});
  }
  return all;
}

std::vector<formats::TensorSpec> as_stored(const std::vector<formats::TensorSpec>& tensors,
                                           const OtherParts& others) {
  std::vector<formats::TensorSpec> all;
  for (const formats::TensorSpec& tensor : tensors) {
    std::ranges::move(others.file_layout().stored_parts(tensor), std::back_inserter(all));
  }
  all.insert(all.end(), others.tensors().begin(), others.tensors().end());
  return all;
}

}  // namespace

ModelWriter::ModelWriter(std::vector<formats::TensorSpec> tensors, const fs::path& folder,
                         StagedFolder::IfOccupied if_occupied, const OtherParts& other_parts,
                         std::optional<AdapterConfig> adapter)
    : tensors_(std::move(tensors)),
      adapter_(std::move(adapter)),
      other_parts_(adapter_ ? OtherParts() : other_parts),
      folder_(folder, if_occupied),
      files_(adapter_ ? formats::WeightWriter::for_adapter(folder_.path(),
                                                           with_aliases(tensors_, *adapter_))
                      : formats::WeightWriter(folder_.path(), as_stored(tensors_, other_parts_))) {
  for (const formats::TensorSpec& tensor : tensors_) {
    parts_[tensor.name] = other_parts_.file_layout().stored_parts(tensor);
  }
}

void ModelWriter::write(const std::string& name, int64_t first, Buffer from) const {
  const std::vector<formats::TensorSpec>& parts = parts_.at(name);
  const DType dtype = parts[0].dtype;
  if (const std::optional<int64_t> at = first_non_finite(from, dtype)) {
    const float value = from.as<float>()[*at];
    if (!std::isfinite(value)) throw InputError(name, " is not finite, so nothing is exported");
    throw InputError(name, " holds ", value, ", which is too large for ", name_of(dtype),
                     ". Export it as fp32", dtype == DType::kFp16 ? " or bf16" : "");
  }
  for_each_part_in(parts, first, from, [&](const auto& part, int64_t start, Buffer piece) {
    files_.write(part.name, start, piece);
  });
  if (!adapter_) return;
  for (const std::string& alias : aliases_of(name, *adapter_)) files_.write(alias, first, from);
}

void ModelWriter::write_all(const TensorReader& read, const Progress& progress) const {
  std::vector<float> memory(kMiB);
  for (const formats::TensorSpec& tensor : tensors_) {
    const int64_t elements = tensor.bytes() / size_of(tensor.dtype);
    for (int64_t first = 0; first < elements; first += std::ssize(memory)) {
      if (progress) progress();
      const Buffer piece{memory.data(), std::min(std::ssize(memory), elements - first),
                         DType::kFp32};
      read(tensor.name, first, piece);
      write(tensor.name, first, piece);
    }
    if (elements >= std::ssize(memory)) sync();  // so that no one wait is long
  }
}

void ModelWriter::publish(const FolderContent& files, const Progress& progress) const {
  other_parts_.copy_to(files_, progress);
  sync();
  if (adapter_) adapter_->for_peft().write_to(folder_.path());
  write_files(folder_.path(), files);
  folder_.publish();
}

}  // namespace sluice::checkpoint
