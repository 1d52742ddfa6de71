#include "src/data/cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iomanip>
#include <vector>

#define XXH_INLINE_ALL  // so that the program needs no library for it
#include <xxhash.h>

#include "core/host.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/log.h"
#include "sluice/core/numeric.h"
#include "src/data/encode_stats.h"
#include "src/data/partial_token_file.h"
#include "src/formats/token_file.h"

namespace sluice {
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

// Removes a damaged file.
bool has_sound_file(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return false;
  try {
    const TokenFile file(path);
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
  if (has_sound_file(path)) return path;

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

}  // namespace sluice
