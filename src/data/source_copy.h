#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "src/data/partial_token_file.h"
#include "src/data/python.h"
#include "src/data/sources.h"

namespace sluice {

// Copies one source's tokens into a partial token file, from where that has got to.
struct SourceCopy {
  // The batches of Python's `encode` command. python/sluice/_data/batch.py is the other end.
  void from_python(PythonCommand& command) const;
  void from_bytes() const;
  void from_token_lines() const;
  void from_numpy() const;

  const SourceFile& source;
  int64_t vocabulary;
  bool skips_bad_records;
  PartialTokenFile& partial;
  std::function<void(int64_t bytes_read)> report;
  const int32_t file = partial.place().file;
  const int64_t skipped = partial.place().pieces;

 private:
  void write_batch(std::string_view content) const;
  void write_token_record(int64_t line, std::string_view json) const;
  void reach(int64_t pieces, int64_t bytes_read) const;
  void finish(std::string stats) const;
};

}  // namespace sluice
