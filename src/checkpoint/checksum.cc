#include "src/checkpoint/checksum.h"

#include <algorithm>
#include <iomanip>
#include <vector>

#define XXH_INLINE_ALL  // so that the program needs no library for it
#include <xxhash.h>

#include "sluice/core/numeric.h"
#include "sluice/core/text.h"

namespace sluice::checkpoint {

struct Checksum::State {
  XXH3_state_t hash{};
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

void Checksum::add(Buffer bytes) { XXH3_64bits_update(&state_->hash, bytes.data, bytes.bytes()); }

void Checksum::add(const File& file, int64_t bytes, const Progress& progress) {
  std::vector<char> block(std::min(bytes, 2 * kMiB));
  for (int64_t done = 0; done < bytes; done += std::ssize(block)) {
    const Buffer piece{block.data(), std::min(std::ssize(block), bytes - done)};
    file.read(done, piece);
    add(piece);
    if (progress) progress();
  }
}

uint64_t Checksum::value() const { return XXH3_64bits_digest(&state_->hash); }

uint64_t Checksum::of(std::string text) {
  Checksum checksum;
  checksum.add({text.data(), std::ssize(text)});
  return checksum.value();
}

std::string Checksum::to_hex(uint64_t value) {
  return str(std::hex, std::setfill('0'), std::setw(16), value);
}

}  // namespace sluice::checkpoint
