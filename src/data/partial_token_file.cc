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

constexpr const char* kDraftExtension = ".sluice-partial";
constexpr const char* kDraftTokens = "tokens";
constexpr const char* kDraftState = "state.json";
constexpr const char* kDraftLock = "lock";
constexpr std::chrono::seconds kSaveEvery{1};
constexpr std::chrono::days kAbandonedAfter{7};

// The lock ends with its process. Where the file system has none, no draft is ever taken over.
std::optional<File> lock_file(const fs::path& path) {
  File file(path, File::Mode::kUpdate);
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) return std::nullopt;
  return file;
}

// Its job has ended, and left nothing that another could use. A draft has no lock file until its
// job holds the lock.
bool is_useless(const fs::path& draft) {
  std::error_code failure;
  const fs::file_time_type written = fs::last_write_time(draft, failure);
  if (!failure && written < fs::file_time_type::clock::now() - kAbandonedAfter) return true;
  if (!fs::exists(draft / kDraftLock, failure)) return false;
  const std::string name = draft.stem();
  const fs::path finished =
      PartialTokenFile::finished_path(draft.parent_path(), name.substr(0, name.rfind('-')));
  if (fs::exists(draft / kDraftState, failure) && !fs::exists(finished, failure)) return false;
  try {
    return lock_file(draft / kDraftLock).has_value();
  } catch (const Error&) {  // another job has removed it meanwhile
    return false;
  }
}

std::vector<fs::path> drafts_in(const fs::path& cache) {
  std::vector<fs::path> drafts;
  std::error_code failure;
  for (const auto& entry : fs::directory_iterator(cache, failure)) {
    if (entry.path().extension() == kDraftExtension) drafts.push_back(entry.path());
  }
  return drafts;
}

}  // namespace

fs::path PartialTokenFile::finished_path(const fs::path& cache, const std::string& name) {
  return cache / (name + ".tokens");
}

void PartialTokenFile::sweep(const fs::path& cache) {
  std::error_code ignored;
  for (const fs::path& draft : drafts_in(cache)) {
    if (is_useless(draft)) fs::remove_all(draft, ignored);
  }
}

PartialTokenFile::PartialTokenFile(const fs::path& cache, const std::string& name,
                                   int64_t vocabulary) {
  std::random_device random;  // process ids repeat across nodes and containers
  folder_ = cache / str(name, "-", std::hex, random(), random(), kDraftExtension);
  for (const fs::path& other : drafts_in(cache)) {
    if (other.filename().string().starts_with(name) && take_over(other, vocabulary)) return;
  }
  if (mkdir(folder_.c_str(), S_IRWXU) != 0) {
    throw Error("cannot write ", folder_, ": ", errno_text());
  }
  const fs::path unseen = folder_ / str(kDraftLock, ".new");
  lock_ = lock_file(unseen);
  fs::rename(unseen, folder_ / kDraftLock);
  writer_.emplace(folder_ / kDraftTokens, vocabulary);
}

bool PartialTokenFile::take_over(const fs::path& other, int64_t vocabulary) {
  std::error_code ignored;
  if (!fs::exists(other / kDraftState, ignored)) return false;
  try {
    lock_ = lock_file(other / kDraftLock);
    if (!lock_) return false;
    fs::rename(other, folder_);
    const Json state = read_json_object(folder_ / kDraftState);
    const auto extent = [&](const char* key) {
      return TokenFileWriter::Extent{state.at(key).at(0), state.at(key).at(1)};
    };
    writer_.emplace(folder_ / kDraftTokens, vocabulary,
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
  replace_file(folder_ / kDraftState,
               to_text({{"file", place_.file},
                        {"pieces", place_.pieces},
                        {"notes", place_.notes},
                        {"data", {mark.data.bytes, mark.data.checksum}},
                        {"index", {mark.index.bytes, mark.index.checksum}},
                        {"dropped", {mark.dropped.bytes, mark.dropped.checksum}},
                        {"record_tokens", mark.record_tokens}}));
  saved_at_ = std::chrono::steady_clock::now();
  is_worth_keeping_ = true;
}

void PartialTokenFile::publish(const fs::path& path) {
  writer().finish(place_.notes);
  fs::rename(folder_ / kDraftTokens, path);
  discard();
}

}  // namespace sluice
