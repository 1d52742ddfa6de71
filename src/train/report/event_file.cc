#include "src/train/report/event_file.h"

#include <array>
#include <bit>
#include <chrono>
#include <cstring>
#include <fstream>
#include <string_view>

#include "sluice/core/numeric.h"

namespace sluice::train::event_file {
namespace {

static_assert(std::endian::native == std::endian::little);

// Field numbers, from TensorBoard's event.proto and summary.proto.
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kEventSessionLog = 7;
constexpr int kSessionLogStatus = 1;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueSimpleValue = 2;

constexpr uint64_t kStatusStart = 1;
constexpr uint64_t kMaxEventBytes = kMiB;
// Every event here begins with its wall time, and then the step's one byte of key.
constexpr size_t kStepOffset = 1 + sizeof(double) + 1;

enum class Wire : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

int64_t read_varint(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t at = 0; at < bytes.size() && 7 * at < 63; ++at) {
    const auto byte = static_cast<uint8_t>(bytes[at]);
    value |= uint64_t{byte & 0x7FU} << (7 * at);
    if (byte < 0x80) break;
  }
  return static_cast<int64_t>(value);
}

std::string field(int number, Wire wire, const std::string& bytes) {
  const std::string key = varint((8 * number) + static_cast<int>(wire));
  return key + (wire == Wire::kBytes ? varint(bytes.size()) : "") + bytes;
}

// CRC-32C, rotated and offset as TFRecord has it.
std::string masked_crc(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82F63B78U);
      table[byte] = crc;
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = (crc >> 8U) ^ kTable[static_cast<uint8_t>(crc ^ byte)];
  return bytes_of<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string record(int64_t step, int number, const std::string& content) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string event = field(kEventWallTime, Wire::kFixed64, bytes_of(now.count())) +
                            field(kEventStep, Wire::kVarint, varint(step)) +
                            field(number, Wire::kBytes, content);
  const std::string length = bytes_of<uint64_t>(event.size());
  return length + masked_crc(length) + event + masked_crc(event);
}

// Fills `bytes`, and says whether they were there with their checksum after them.
bool read_checked(std::istream& file, std::string& bytes) {
  std::string crc(sizeof(uint32_t), '\0');
  file.read(bytes.data(), std::ssize(bytes)).read(crc.data(), std::ssize(crc));
  return file && crc == masked_crc(bytes);
}

}  // namespace

std::string version_record() { return record(0, kEventFileVersion, "brain.Event:2"); }

std::string start_record(int64_t step) {
  return record(step, kEventSessionLog,
                field(kSessionLogStatus, Wire::kVarint, varint(kStatusStart)));
}

std::string scalars_record(int64_t step, const Scalars& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary +=
        field(kSummaryValue, Wire::kBytes,
              field(kValueTag, Wire::kBytes, tag) +
                  field(kValueSimpleValue, Wire::kFixed32, bytes_of(static_cast<float>(value))));
  }
  return record(step, kEventSummary, summary);
}

int64_t bytes_through(const std::filesystem::path& file, int64_t last_step) {
  std::ifstream records(file, std::ios::binary);
  int64_t kept = 0;
  for (std::string header(sizeof(uint64_t), '\0'); read_checked(records, header);) {
    uint64_t length = 0;
    std::memcpy(&length, header.data(), sizeof(length));
    if (length <= kStepOffset || length > kMaxEventBytes) break;
    std::string event(length, '\0');
    if (!read_checked(records, event)) break;
    if (read_varint(std::string_view(event).substr(kStepOffset)) > last_step) break;
    kept = records.tellg();
  }
  return kept;
}

}  // namespace sluice::train::event_file
