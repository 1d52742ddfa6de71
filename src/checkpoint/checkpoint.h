#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "src/checkpoint/checksum.h"
#include "src/checkpoint/manifest.h"
#include "src/formats/safetensors.h"

namespace sluice::checkpoint {

// A file of a checkpoint is missing, or is not what was saved. A failure to read one is not this,
// since it may pass.
class Damage : public InputError {
 public:
  using InputError::InputError;
};

// A saved checkpoint, read by parameter and range, so that the ranks and tiers that wrote it do not
// matter. Thread safe.
class Checkpoint {
 public:
  // Reads the manifest, and checks that every file is there with its size.
  explicit Checkpoint(std::filesystem::path folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }

  // Checks the content of every `shares`-th file, from file `share` on.
  void verify(int share = 0, int shares = 1, const Progress& progress = {}) const;

  // Fills `to` from element `first` of the parameter on.
  void read(const std::string& parameter, optim::StatePart part, int64_t first, Buffer to) const;

 private:
  std::shared_ptr<const formats::SafetensorsReader> open(int64_t file) const;

  std::filesystem::path folder_;
  Manifest manifest_;
  mutable std::mutex mutex_;
  mutable std::map<int64_t, std::shared_ptr<const formats::SafetensorsReader>> open_files_;
};

}  // namespace sluice::checkpoint
