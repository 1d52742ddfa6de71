#include "src/checkpoint/checkpoint.h"

#include <algorithm>
#include <utility>

namespace sluice::checkpoint {
namespace {

File open_saved(const std::filesystem::path& path) {
  std::error_code problem;
  if (std::filesystem::status(path, problem).type() == std::filesystem::file_type::not_found) {
    throw Damage("cannot read ", path, ": ", problem.message());
  }
  return {path, File::Mode::kRead};
}

Manifest read_manifest(const std::filesystem::path& path) {
  const File file = open_saved(path);
  std::string text(std::min(file.size(), Manifest::kMaxBytes), '\0');
  file.read(0, {text.data(), std::ssize(text)});
  try {
    return Manifest::parse(text, str(path));
  } catch (const NewerFormat&) {
    throw;
  } catch (const InputError& error) {
    throw Damage(error.what());
  }
}

}  // namespace

Checkpoint::Checkpoint(std::filesystem::path folder)
    : folder_(std::move(folder)), manifest_(read_manifest(folder_ / Manifest::kFileName)) {
  for (const Manifest::File& listed : manifest_.files) {
    const File file = open_saved(folder_ / listed.name);
    if (file.size() != listed.bytes) {
      throw Damage(str(file.path()), file.size() < listed.bytes ? " is truncated" : " has grown",
                   ": it has ", format_count(file.size()), " bytes, and was saved with ",
                   format_count(listed.bytes));
    }
  }
}

void Checkpoint::verify(int share, int shares, const Progress& progress) const {
  for (size_t index = share; index < manifest_.files.size(); index += shares) {
    const Manifest::File& listed = manifest_.files[index];
    const File file(folder_ / listed.name, File::Mode::kRead);
    Checksum checksum;
    checksum.add(file, listed.bytes, progress);
    if (Checksum::to_hex(checksum.value()) != listed.checksum) {
      throw Damage(str(file.path()), " has been altered: its checksum is not the saved one");
    }
  }
}

void Checkpoint::read(const std::string& parameter, optim::StatePart part, int64_t first,
                      Buffer to) const {
  const Manifest::Parameter& saved = manifest_.parameters.at(parameter);
  const std::string name = shard_name(saved.unit, part);
  int64_t start = 0;
  for (const Manifest::Range& range : saved.ranges) {
    const int64_t begin = std::max(first, start);
    const int64_t end = std::min(first + to.elements, start + range.count);
    if (begin < end) {
      open(range.file)
          ->read(name, range.first + (begin - start), to.slice(begin - first, end - begin));
    }
    start += range.count;
  }
}

std::shared_ptr<const formats::SafetensorsReader> Checkpoint::open(int64_t file) const {
  constexpr size_t kMaxOpenFiles = 256;  // a process may have as few as 1,024 descriptors
  const std::lock_guard lock(mutex_);
  if (!open_files_.contains(file)) {
    if (open_files_.size() == kMaxOpenFiles) open_files_.clear();
    open_files_[file] =
        std::make_shared<formats::SafetensorsReader>(folder_ / manifest_.files.at(file).name);
  }
  return open_files_[file];
}

}  // namespace sluice::checkpoint
