#include "src/formats/mapped_file.h"

#include <sys/mman.h>

#include "sluice/core/error.h"
#include "sluice/core/file.h"

namespace sluice::formats {

MappedFile::MappedFile(const std::filesystem::path& path) {
  const File file(path, File::Mode::kRead);
  const auto length = narrow<size_t>(file.size());
  if (length == 0) return;  // mmap refuses an empty range
  void* start = mmap(nullptr, length, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (start == MAP_FAILED) throw Error("cannot map ", path, ": ", errno_text());
  start_ = {static_cast<std::byte*>(start), Unmap{length}};
}

void MappedFile::Unmap::operator()(std::byte* start) const { munmap(start, length); }

}  // namespace sluice::formats
