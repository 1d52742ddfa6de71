#include "src/data/sources/file_format.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/json.h"
#include "src/data/sources/readers.h"
#include "src/formats/signature.h"

namespace sluice::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

[[noreturn]] void refuse(const fs::path& path, const formats::Signature& found) {
  constexpr std::string_view kConvert =
      "Sluice reads text, JSON, JSON Lines, CSV, TSV, Parquet and .npy: convert it to one of those";
  throw InputError("the data file ", path, " is ", found.what, ". ",
                   found.remedy.empty() ? kConvert : found.remedy);
}

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return text.starts_with(prefix); });
}

// In lower case, and from before a compressor's.
std::string inner_extension(const fs::path& path) {
  std::string name = path.filename();
  for (char& letter : name) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  const fs::path lowered = name;
  const bool is_packed = starts_with_any(lowered.extension().string(), {".gz", ".zst"});
  return (is_packed ? lowered.stem() : lowered).extension();
}

// Nothing, if the name does not tell.
std::optional<FileLayout> layout_by_name(const fs::path& path) {
  const std::string extension = inner_extension(path);
  if (extension == ".csv") return FileLayout::kCsv;
  if (extension == ".tsv") return FileLayout::kTsv;
  if (starts_with_any(extension, {".json", ".ndjson"})) return FileLayout::kJson;
  if (extension == ".parquet" || extension == ".npy") {
    refuse(path, {str("not a plain ", extension, " file, despite its name"),
                  "If it is compressed, unpack it; else download or copy it again"});
  }
  if (extension == ".arrow" || extension == ".xls") refuse(path, {"a table of another kind"});
  return std::nullopt;
}

// The first few characters that are not blank.
std::string opening_of(std::string_view head) {
  constexpr size_t kLength = 3;
  std::string opening;
  for (const char letter : head) {
    if (std::isspace(static_cast<unsigned char>(letter)) == 0) opening += letter;
    if (opening.size() == kLength) break;
  }
  return opening;
}

// Whether a line near the top could be a header: words with a tab between them, or on the first
// line a bare comma or semicolon. Python knows the columns, and decides.
bool may_be_table(std::string_view head) {
  constexpr int kHeaderWithinLines = 30;
  int line = 0;
  char last = '\n';       // but for blanks, quotes and delimiters
  bool is_apart = false;  // a delimiter has come since
  for (size_t at = 0; at < head.size() && line < kHeaderWithinLines; ++at) {
    const char letter = head[at];
    const bool is_bare = at + 1 < head.size() && head[at + 1] != ' ';
    if (letter == '\t' || (line == 0 && is_bare && (letter == ',' || letter == ';'))) {
      is_apart = last != '\n';
    } else if (letter != ' ' && letter != '"') {
      if (is_apart && std::isalpha(static_cast<unsigned char>(letter)) != 0) return true;
      if (letter == '\n') ++line;
      last = letter;
      is_apart = false;
    }
  }
  return false;
}

FileLayout layout_by_content(std::string_view head, const DataConfig& config) {
  if (config.format == DataFormat::kText) return FileLayout::kText;
  if (starts_with_any(opening_of(head), {R"({")", R"([{")"})) return FileLayout::kJson;
  if (config.format) return FileLayout::kCsv;
  return may_be_table(head) ? FileLayout::kUnknown : FileLayout::kText;
}

// A file with no line at all counts, since that too needs no Python to be read.
bool starts_with_token_line(const fs::path& path, std::string_view head) {
  if (opening_of(head).starts_with('[')) return false;  // an array may be one line of any length
  ByteReader reader(path);
  std::string line;
  if (!reader.next_line(line)) return true;
  return line.find(R"("input_ids")") != std::string::npos &&
         Json::parse(line, nullptr, /*allow_exceptions=*/false).contains("input_ids");
}

}  // namespace

FileFormat detect_format(const fs::path& path, const DataConfig& config) {
  const std::string head = formats::read_head(File(path, File::Mode::kRead));
  if (head.starts_with("PAR1\x15")) return {FileLayout::kParquet};
  if (head.starts_with("\x93NUMPY")) return {FileLayout::kNumpy};
  const auto for_python = [&](std::string_view compression) {
    return FileFormat{layout_by_name(path).value_or(FileLayout::kUnknown), compression};
  };
  if (head.starts_with("\x1F\x8B")) return for_python("gzip");
  if (head.starts_with("\x28\xB5\x2F\xFD")) return for_python("zstd");
  if (starts_with_any(head, {"\xFF\xFE", "\xFE\xFF", "\0\0\xFE\xFF"sv})) return for_python("");
  if (const std::optional<formats::Signature> other = formats::recognize(head))
    refuse(path, *other);

  const std::string start(ByteReader(path).next_block().substr(0, head.size()));
  const std::optional<FileLayout> named = layout_by_name(path);
  FileFormat format{.layout = named.value_or(layout_by_content(start, config)), .is_guess = !named};
  const bool is_given_as_text = format.is_plain_text() && config.format;
  if (!is_given_as_text && head.find('\0') != std::string::npos) {
    refuse(path, {"binary, or UTF-16 with no byte-order mark: it has zero bytes",
                  "Give text in UTF-8, or token ids as .npy"});
  }
  const bool may_be_tokens = format.layout == FileLayout::kJson && config.columns.empty() &&
                             config.format.value_or(DataFormat::kTokens) == DataFormat::kTokens;
  if (may_be_tokens && starts_with_token_line(path, start)) format.layout = FileLayout::kTokenLines;
  return format;
}

}  // namespace sluice::data
