#include "src/data/partial_token_file.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <random>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPartialExtension = ".sluice-partial";
constexpr const char* kPartialTokens = "tokens";
constexpr const char* kPartialState = "state.json";
constexpr const char* kPartialLock = "lock";
constexpr std::chrono::seconds kSaveEvery{1};
constexpr std::chrono::days kAbandonedAfter{7};

// The lock ends with its process. Where the file system has none, no partial token file is ever
// taken over.
std::optional<File> lock_file(const fs::path& path) {
  File file(path, File::Mode::kUpdate);
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) return std::nullopt;
  return file;
}

// Its job has ended, and left nothing that another could use. A partial token file has no lock file
// until its job holds the lock.
bool is_useless(const fs::path& partial) {
  std::error_code failure;
  const fs::file_time_type written = fs::last_write_time(partial, failure);
  if (!failure && written < fs::file_time_type::clock::now() - kAbandonedAfter) return true;
  if (!fs::exists(partial / kPartialLock, failure)) return false;
  const std::string name = partial.stem();
  const fs::path finished =
      PartialTokenFile::finished_path(partial.parent_path(), name.substr(0, name.rfind('-')));
  if (fs::exists(partial / kPartialState, failure) && !fs::exists(finished, failure)) return false;
  try {
    return lock_file(partial / kPartialLock).has_value();
  } catch (const Error&) {  // another job has removed it meanwhile
    return false;
  }
}

std::vector<fs::path> partial_files_in(const fs::path& cache) {
  std::vector<fs::path> found;
  std::error_code failure;
  for (const auto& entry : fs::directory_iterator(cache, failure)) {
    if (entry.path().extension() == kPartialExtension) found.push_back(entry.path());
  }
  return found;
}

}  // namespace

fs::path PartialTokenFile::finished_path(const fs::path& cache, const std::string& name) {
  return cache / (name + ".tokens");
}

void PartialTokenFile::sweep(const fs::path& cache) {
  std::error_code ignored;
  for (const fs::path& partial : partial_files_in(cache)) {
    if (is_useless(partial)) fs::remove_all(partial, ignored);
  }
}

PartialTokenFile::PartialTokenFile(const fs::path& cache, const std::string& name,
                                   int64_t vocabulary) {
  std::random_device random;  // process ids repeat across nodes and containers
  folder_ = cache / str(name, "-", std::hex, random(), random(), kPartialExtension);
  for (const fs::path& other : partial_files_in(cache)) {
    if (other.filename().string().starts_with(name) && take_over(other, vocabulary)) return;
  }
  if (mkdir(folder_.c_str(), S_IRWXU) != 0) {
    throw Error("cannot write ", folder_, ": ", errno_text());
  }
  const fs::path unseen = folder_ / str(kPartialLock, ".new");
  lock_ = lock_file(unseen);
  fs::rename(unseen, folder_ / kPartialLock);
  writer_.emplace(folder_ / kPartialTokens, vocabulary);
}

bool PartialTokenFile::take_over(const fs::path& other, int64_t vocabulary) {
  std::error_code ignored;
  if (!fs::exists(other / kPartialState, ignored)) return false;
  try {
    lock_ = lock_file(other / kPartialLock);
    if (!lock_) return false;
    fs::rename(other, folder_);
    const Json state = read_json_object(folder_ / kPartialState);
    const auto extent = [&](const char* key) {
      return TokenFileWriter::Extent{state.at(key).at(0), state.at(key).at(1)};
    };
    writer_.emplace(folder_ / kPartialTokens, vocabulary,
                    TokenFileWriter::Mark{extent("data"), extent("index"), extent("dropped"),
                                          state.at("record_tokens")});
    place_ = {state.at("file"), state.at("pieces"), state.at("notes")};
  } catch (const std::exception&) {  // it is damaged, another user's, or taken meanwhile
    fs::remove_all(folder_, ignored);
    return false;
  }
  is_worth_keeping_ = true;
  return true;
}

PartialTokenFile::~PartialTokenFile() {
  writer_.reset();  // NFS cannot remove a folder with open files
  lock_.reset();
  std::error_code ignored;
  if (!is_worth_keeping_) fs::remove_all(folder_, ignored);
}

void PartialTokenFile::reach(SourcePlace place) {
  place_ = std::move(place);
  if (std::chrono::steady_clock::now() - saved_at_ >= kSaveEvery) save();
}

void PartialTokenFile::save() {
  const TokenFileWriter::Mark mark = writer().save();
  replace_file(folder_ / kPartialState,
               to_text({{"file", place_.file},
                        {"pieces", place_.pieces},
                        {"notes", place_.stats},
                        {"data", {mark.data.bytes, mark.data.checksum}},
                        {"index", {mark.index.bytes, mark.index.checksum}},
                        {"dropped", {mark.dropped.bytes, mark.dropped.checksum}},
                        {"record_tokens", mark.record_tokens}}));
  saved_at_ = std::chrono::steady_clock::now();
  is_worth_keeping_ = true;
}

void PartialTokenFile::publish(const fs::path& path) {
  writer().finish(place_.stats);
  fs::rename(folder_ / kPartialTokens, path);
  discard();
}

}  // namespace sluice
