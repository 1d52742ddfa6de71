#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/json.h"
#include "src/data/config.h"
#include "src/data/corpus.h"
#include "src/data/encode/cache.h"
#include "src/data/sources/files.h"

namespace sluice::data {

// An InputError unless `tokenizer` can turn text into this model's ids. `what` has the text.
void require_tokenizer(const std::optional<std::string>& tokenizer, int64_t vocabulary,
                       const std::string& what);

// The arguments of Python's Encoder.
Json encoder_settings(const DataConfig& config, const std::optional<std::string>& chat_template,
                      int64_t vocabulary);

// Turns source files into one token file. It reads ids and bytes itself, and leaves every other
// file to Python.
class Encoder {
 public:
  // `files` are those of `listed`.
  Encoder(std::vector<SourceFile> files, const DataSources& listed, const DataConfig& config,
          const CorpusContext& context);

  // Together, these two decide every byte that write() writes.
  std::vector<std::filesystem::path> inputs() const;
  std::string settings() const;

  int64_t id_limit() const;  // all that it writes is below this

  // Writes all that the partial token file still lacks.
  void write(PartialTokenFile& partial) const;

 private:
  bool needs_python(const SourceFile& source) const;
  const std::string& request_for(int32_t file) const { return requests_[sources_[file].source]; }
  // For the files from there on that have the same request.
  std::vector<std::string> python_arguments(const SourcePlace& from) const;

  std::vector<SourceFile> sources_;
  int64_t vocabulary_;
  RecordUse use_;
  bool is_bytes_;
  bool skips_bad_records_;
  std::optional<std::filesystem::path> tokenizer_json_;  // nothing, unless Python may need it
  std::vector<std::string> requests_;                    // JSON: the settings for Python, by source
};

}  // namespace sluice::data
