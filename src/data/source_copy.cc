#include "src/data/source_copy.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "src/data/byte_reader.h"
#include "src/data/encode_stats.h"
#include "src/data/numpy_reader.h"
#include "src/data/token_records.h"

namespace sluice {
namespace {

struct PartHeader {
  enum Kind : uint8_t { kOpenText, kText, kLabelled, kTokenRecord, kIds, kDropped } kind;
  Link link;
  uint32_t bytes;
  int64_t line;
};

void write_numbers(const PartHeader& header, std::string_view payload, Origin origin,
                   TokenFileWriter& writer) {
  std::vector<int32_t> numbers(payload.size() / sizeof(int32_t));
  if (!numbers.empty()) std::memcpy(numbers.data(), payload.data(), payload.size());
  const bool is_labelled = header.kind == PartHeader::kLabelled;
  const size_t tokens = is_labelled ? numbers.size() / 2 : numbers.size();
  writer.append(std::span(numbers).first(tokens));
  if (header.kind == PartHeader::kOpenText) return;
  const RecordKind plain =
      header.kind == PartHeader::kIds ? RecordKind::kTokens : RecordKind::kText;
  writer.end_record(is_labelled ? RecordKind::kLabelled : plain, origin,
                    std::span(numbers).subspan(tokens), header.link);
}

}  // namespace

void SourceCopy::from_python(PythonCommand& command) const {
  for (;;) {
    const Json end = Json::parse(command.receive());
    write_batch(command.receive());
    report(end.at("bytes_read"));
    if (end.at("is_end")) {
      finish(to_text(end.at("notes")));
      return;
    }
    partial.reach({file, end.at("pieces"), to_text(end.at("notes"))});
  }
}

void SourceCopy::from_bytes() const {
  ByteReader reader(source.path);
  std::vector<int32_t> ids;
  int64_t blocks = 0;
  for (auto block = reader.next_block(); !block.empty(); block = reader.next_block()) {
    if (++blocks <= skipped) continue;
    ids.resize(block.size());
    std::ranges::transform(block, ids.begin(), [](unsigned char byte) { return byte; });
    partial.writer().append(ids);
    reach(blocks, reader.bytes_read());
  }
  partial.writer().end_record(RecordKind::kText, {.file = file});
  finish(partial.place().stats);
}

void SourceCopy::from_token_lines() const {
  ByteReader reader(source.path);
  for (std::string line; reader.next_line(line);) {
    if (reader.line_number() <= skipped) continue;
    write_token_record(reader.line_number(), line);
    reach(reader.line_number(), reader.bytes_read());
  }
  finish(partial.place().stats);
}

// One dimension is a stream, like text. Two are a record a row.
void SourceCopy::from_numpy() const {
  constexpr int64_t kIdsAtOnce = int64_t{1} << 18U;
  const NumpyReader reader(source.path, vocabulary);
  const int64_t row = reader.row_length();
  for (int64_t done = skipped; done < reader.elements();) {
    const int64_t left = row > 0 ? row - (done % row) : reader.elements() - done;
    const int64_t count = std::min(left, kIdsAtOnce);
    partial.writer().append(reader.read(done, count));
    done += count;
    if (count == left) {
      partial.writer().end_record(row > 0 ? RecordKind::kTokens : RecordKind::kText,
                                  {file, row > 0 ? done / row : 0});
    }
    reach(done, reader.offset_of(done));
  }
  finish(partial.place().stats);
}

void SourceCopy::write_batch(std::string_view content) const {
  while (!content.empty()) {
    PartHeader header{};
    check(content.size() >= sizeof header, "a batch ends within a header");
    std::memcpy(&header, content.data(), sizeof header);
    const std::string_view payload = content.substr(sizeof header, header.bytes);
    content.remove_prefix(sizeof header + payload.size());

    if (header.kind == PartHeader::kTokenRecord) {
      write_token_record(header.line, payload);
    } else if (header.kind == PartHeader::kDropped) {
      DroppedRecord{{file, header.line}, std::string(payload)}.list_in(partial.writer());
    } else {
      write_numbers(header, payload, {file, header.line}, partial.writer());
    }
  }
}

void SourceCopy::write_token_record(int64_t line, std::string_view json) const {
  TokenFileWriter& writer = partial.writer();
  std::vector<TokenRecord> samples;
  std::string reason = "has no tokens";
  try {
    if (std::ssize(json) > ByteReader::kMaxLineBytes) {
      throw RecordError("is over the limit of ", format_bytes(ByteReader::kMaxLineBytes),
                        " for a record. Split it into several");
    }
    samples = parse_token_record(json, vocabulary);
  } catch (const RecordError& problem) {
    if (!skips_bad_records) {
      throw InputError(source.describe(line), " ", problem.what(),
                       ". To leave out such records, set data.skip_bad_records=true");
    }
    reason = problem.what();
  }
  if (samples.empty()) DroppedRecord{{file, line}, reason}.list_in(writer);
  Link link = Link::kNone;
  for (const auto& [ids, labels] : samples) {
    writer.append(ids);
    writer.end_record(labels.empty() ? RecordKind::kTokens : RecordKind::kLabelled, {file, line},
                      labels, std::exchange(link, Link::kSameRow));
  }
}

void SourceCopy::reach(int64_t pieces, int64_t bytes_read) const {
  partial.reach({file, pieces, partial.place().stats});
  report(bytes_read);
}

void SourceCopy::finish(std::string stats) const { partial.reach({file + 1, 0, std::move(stats)}); }

}  // namespace sluice
