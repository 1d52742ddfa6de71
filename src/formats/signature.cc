#include "src/formats/signature.h"

#include <algorithm>
#include <array>

#include "sluice/core/numeric.h"

namespace sluice::formats {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kHeadBytes = 8 * kKiB;
constexpr std::string_view kUnpack = "Unpack it first";
constexpr std::string_view kReencode = "Save it as UTF-8";

struct Magic {
  std::string_view prefix;
  Signature signature;
};

constexpr std::array kMagics{
    Magic{"version https://git-lfs",
          {"a Git LFS pointer, not the content", "Run `git lfs pull` in its repository"}},
    Magic{"\x1F\x8B\x08", {"compressed with gzip", kUnpack}},
    Magic{"\x28\xB5\x2F\xFD", {"compressed with zstd", kUnpack}},
    Magic{"\xFD\x37zXZ\0"sv, {"compressed with xz", kUnpack}},
    Magic{"BZh91AY&SY", {"compressed with bzip2", kUnpack}},
    Magic{"PK\x03\x04", {"a zip archive, such as a PyTorch pickle or an Office document", ""}},
    Magic{"PAR1\x15", {"a Parquet table", ""}},
    Magic{"ARROW1\0"sv, {"an Arrow table", ""}},
    Magic{"\x93NUMPY", {"a NumPy array", ""}},
    Magic{"GGUF\x03", {"a GGUF model", ""}},
    Magic{"%PDF-", {"a PDF document", ""}},
    Magic{"\xFF\xFE\0\0"sv, {"UTF-32 text", kReencode}},
    Magic{"\xFF\xFE", {"UTF-16 text", kReencode}},
    Magic{"\xFE\xFF", {"UTF-16 text", kReencode}},
};

}  // namespace

std::string read_head(const File& file) {
  std::string head(std::min(file.size(), kHeadBytes), '\0');
  file.read(0, {head.data(), std::ssize(head)});
  return head;
}

std::optional<Signature> recognize(std::string_view head) {
  for (const Magic& magic : kMagics) {
    if (head.starts_with(magic.prefix)) return magic.signature;
  }
  return std::nullopt;
}

}  // namespace sluice::formats
