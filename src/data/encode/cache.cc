#include "src/data/encode/cache.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iomanip>
#include <random>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "core/host.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/json.h"
#include "sluice/core/log.h"
#include "sluice/core/numeric.h"
#include "src/data/encode/encoder.h"
#include "src/data/encode/stats.h"
#include "src/formats/token_file.h"

#define XXH_INLINE_ALL  // so that the program needs no library for it
#include <xxhash.h>

namespace sluice::data {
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
      return formats::TokenFileWriter::Extent{state.at(key).at(0), state.at(key).at(1)};
    };
    writer_.emplace(folder_ / kPartialTokens, vocabulary,
                    formats::TokenFileWriter::Mark{extent("data"), extent("index"),
                                                   extent("dropped"), state.at("record_tokens")});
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
  const formats::TokenFileWriter::Mark mark = writer().save();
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

namespace {

namespace fs = std::filesystem;

std::string content_hash(const std::string& settings, const std::vector<fs::path>& paths) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  // Each part comes after its length, so that bytes cannot move between parts unnoticed.
  const auto announce = [&](int64_t bytes) { XXH3_128bits_update(&state, &bytes, sizeof bytes); };
  announce(std::ssize(settings));
  XXH3_128bits_update(&state, settings.data(), settings.size());

  std::vector<char> block(kMiB);
  for (const fs::path& path : paths) {
    const File file(path, File::Mode::kRead);
    const int64_t size = file.size();
    announce(size);
    for (int64_t done = 0; done < size; done += std::ssize(block)) {
      const int64_t bytes = std::min(size - done, std::ssize(block));
      file.read(done, {block.data(), bytes});
      XXH3_128bits_update(&state, block.data(), bytes);
    }
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return str(std::hex, std::setfill('0'), std::setw(16), hash.high64, std::setw(16), hash.low64);
}

// Whether the image files that it refers to are still there, and have not changed since it was
// made.
bool has_current_images(const fs::path& path) {
  const formats::TokenFile file(path);
  const fs::file_time_type made = fs::last_write_time(path);
  for (int64_t record = 0; record < file.records(); ++record) {
    const std::string_view attachment = file.attachment(record);
    if (attachment.empty()) continue;
    for (const Json& image : Json::parse(attachment.substr(attachment.find('\n')))) {
      if (!image.contains("path")) continue;
      std::error_code is_gone;
      if (fs::last_write_time(image["path"].get<std::string>(), is_gone) > made || is_gone)
        return false;
    }
  }
  return true;
}

// It removes a damaged one.
bool has_sound_file(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return false;
  try {
    const formats::TokenFile file(path);
    file.verify();
    EncodeStats::parse(file.encode_stats());
    return true;
  } catch (const InputError& problem) {
    log::warning(problem.what(), ". Making it again");
    fs::remove(path, ignored);
    return false;
  }
}

void make_ready(const fs::path& folder) {
  std::error_code failure;
  if (fs::create_directories(folder, failure)) chmod(folder.c_str(), S_IRWXU);
  if (failure || access(folder.c_str(), W_OK) != 0) {
    throw InputError("cannot write to the data cache ", folder, ": ",
                     failure ? failure.message() : errno_text(),
                     ". Set data.cache to another folder");
  }
}

}  // namespace

fs::path cache_folder(const std::optional<std::string>& setting) {
  return setting ? fs::absolute(*setting) : user_cache_folder();
}

fs::path cached_token_file(const fs::path& folder, const Encoder& encoder) {
  const auto hash = [&] { return content_hash(encoder.settings(), encoder.inputs()); };
  const std::string name = hash();
  fs::path path = PartialTokenFile::finished_path(folder, name);
  if (access(path.c_str(), R_OK) != 0 && errno == EACCES) {  // another user has the same data
    path = PartialTokenFile::finished_path(folder, str(name, "-", geteuid()));
  }
  // Tokens are the data in other words. A folder that the user made keeps the mode it was given.
  if (folder == user_cache_folder()) chmod(folder.c_str(), S_IRWXU);
  PartialTokenFile::sweep(folder);
  if (has_sound_file(path)) {
    if (has_current_images(path)) return path;
    fs::remove(path);
  }

  make_ready(folder);
  PartialTokenFile partial(folder, name, encoder.id_limit());
  try {
    encoder.write(partial);
    // Otherwise the new content's tokens would be served for the old content from now on.
    if (hash() != name) throw InputError("the data changed while it was being read. Run again");
  } catch (const InputError&) {
    partial.discard();  // the remedy is to change the data, and that changes the name
    throw;
  }
  // A faster job may be training from its copy, and on NFS replacing that would break its map.
  if (!has_sound_file(path)) partial.publish(path);
  partial.discard();
  return path;
}

}  // namespace sluice::data
