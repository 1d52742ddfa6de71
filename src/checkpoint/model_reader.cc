#include "src/checkpoint/model_reader.h"

#include <algorithm>
#include <set>
#include <utility>

#include "sluice/core/log.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

// What the files call that tensor, if they have it in one piece.
std::string name_in(const formats::ModelWeights& files, const std::string& name,
                    const FileLayout& file_layout) {
  if (files.find(name) != nullptr) return name;
  // A model saved without its head, as GPT-2 was, lacks the first part of each name.
  const std::string headless = name.substr(name.find('.') + 1);
  return files.find(headless) != nullptr ? headless : file_layout.stored_name(name);
}

std::vector<formats::TensorSpec> find_parts(const formats::ModelWeights& files,
                                            const plan::NamedTensor& tensor,
                                            const FileLayout& file_layout, const fs::path& folder) {
  const std::string whole = name_in(files, tensor.name, file_layout);
  std::vector<formats::TensorSpec> parts{{whole, DType::kFp32, tensor.shape}};
  if (files.find(whole) == nullptr)
    parts = file_layout.stored_parts({tensor.name, DType::kFp32, tensor.shape});
  for (const formats::TensorSpec& part : parts) {
    const formats::StoredTensor* stored = files.find(part.name);
    require_shape(part.name, part.shape, stored != nullptr ? &stored->shape : nullptr, folder);
    if (stored->dtype != DType::kFp32 && stored->dtype != DType::kBf16 &&
        stored->dtype != DType::kFp16) {
      throw InputError(part.name, " in ", folder, " is stored as ", stored->stored_type,
                       "; expected F32, BF16 or F16, or NF4, FP8 or MXFP4 with its scales");
    }
  }
  return parts;
}

void warn_of_leftovers(const formats::ModelWeights& files, const std::set<std::string>& used,
                       const FileLayout& file_layout, const fs::path& folder) {
  std::vector<std::string> unused;
  for (const std::string& name : files.names()) {
    // Old versions of transformers saved masks and RoPE tables, which are not weights.
    const bool constant = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                          name.ends_with(".inv_freq");
    if (!used.contains(name) && !constant && !file_layout.name_in_other_parts(name))
      unused.push_back(name);
  }
  if (!unused.empty()) {
    log::warning(unused.size(), " tensor(s) in ", folder, " are not part of the model that ",
                 "config.json describes, and are left out. The first is ", unused[0]);
  }
}

// Some tied models store the head too. Its start is enough to tell a copy from a head of its own.
bool head_differs(const formats::ModelWeights& files, const std::string& head,
                  const std::string& embedding) {
  if (files.find(head) == nullptr || files.find(embedding) == nullptr) return false;
  const int64_t count = std::min(
      {files.find(head)->elements(), files.find(embedding)->elements(), int64_t{1} << 18U});
  const auto start_of = [&](const std::string& name) {
    std::vector<float> values(count);
    files.read(name, 0, {values.data(), count, DType::kFp32});
    return values;
  };
  return start_of(head) != start_of(embedding);
}

}  // namespace

ModelReader::ModelReader(const TensorMap& tensors, const fs::path& folder,
                         const FileLayout& file_layout)
    : files_(folder) {
  std::set<std::string> used;
  tensors.for_each([&](const plan::NamedTensor& tensor) {
    parts_[tensor.name] = find_parts(files_, tensor, file_layout, folder);
    for (const formats::TensorSpec& part : parts_[tensor.name]) used.insert(part.name);
    offer_packed(tensor);
  });
  const std::string head = name_in(files_, kHeadName, file_layout);
  if (used.insert(head).second &&
      head_differs(files_, head, parts_[tensors.front().name][0].name)) {
    throw InputError("config.json ties the head to the embedding, but in ", folder,
                     " they differ. Set tie_word_embeddings to false there");
  }
  warn_of_leftovers(files_, used, file_layout, folder);
}

void ModelReader::offer_packed(const plan::NamedTensor& tensor) {
  std::vector<formats::PackedTensor> parts;
  for (const formats::TensorSpec& part : parts_[tensor.name]) {
    const formats::PackedTensor* packed = files_.find_packed(part.name);
    if (packed == nullptr || !formats::PackedTensor::suits(packed->packing, part.shape)) return;
    if (parts.emplace_back(*packed).packing != parts[0].packing) return;
  }
  packed_[tensor.name] = formats::PackedTensor::joining(std::move(parts), tensor.shape);
}

void ModelReader::read(const std::string& name, int64_t first, Buffer to) const {
  for_each_part_in(parts_.at(name), first, to, [&](const auto& part, int64_t start, Buffer piece) {
    files_.read(part.name, start, piece);
  });
}

bool has_own_head(const fs::path& folder, const std::string& embedding,
                  const FileLayout& file_layout) {
  const formats::ModelWeights files(folder);
  return head_differs(files, name_in(files, kHeadName, file_layout),
                      name_in(files, embedding, file_layout));
}

void require_shape(const std::string& name, const std::vector<int64_t>& shape,
                   const std::vector<int64_t>* stored, const fs::path& folder) {
  if (stored == nullptr) {
    throw InputError("the weights in ", folder, " lack ", name,
                     ". Check that config.json belongs to them");
  }
  if (*stored != shape) {
    throw InputError(name, " in ", folder, " has the shape [", join(*stored),
                     "], but config.json makes it [", join(shape), "]");
  }
}

}  // namespace sluice::checkpoint
