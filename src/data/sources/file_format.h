#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string_view>

#include "src/data/config.h"

namespace sluice::data {

// How a file holds its records. What they mean is a DataFormat.
enum class FileLayout : uint8_t {
  kText,        // plain UTF-8, all of it one record
  kTokenLines,  // JSON Lines of input_ids, in plain UTF-8
  kNumpy,
  kJson,  // an array of objects, or JSON Lines
  kCsv,
  kTsv,
  kParquet,
  kUnknown,  // text or records: Python must read it to tell
};
constexpr auto enum_names(FileLayout /*tag*/) {
  return std::array{"text", "token-lines", "numpy", "json", "csv", "tsv", "parquet", "unknown"};
}

struct FileFormat {
  FileLayout layout = FileLayout::kText;
  std::string_view compression;  // as Arrow names it
  bool is_guess = false;         // only its content suggests the layout

  bool is_plain_text() const { return layout == FileLayout::kText; }
  bool may_be_text() const { return is_plain_text() || layout == FileLayout::kUnknown; }
};

// Goes by the file's first bytes, its extension, data.format and data.columns. Almost any file
// could pass for text, so every sign of a kind that Sluice does not read is refused.
FileFormat detect_format(const std::filesystem::path& path, const DataConfig& config);

}  // namespace sluice::data
