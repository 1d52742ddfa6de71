#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/formats/token_file.h"
#include "src/formats/token_file_layout.h"

namespace sluice::formats {
namespace {

class Hash {
 public:
  Hash() { XXH3_64bits_reset(&state_); }
  void add(std::string_view bytes) { XXH3_64bits_update(&state_, bytes.data(), bytes.size()); }
  uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

template <class T>
std::string_view bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

// A file that grows at its end, through a buffer. Only its owner may read it.
class Tail {
 public:
  // Its content begins at `start`. Given `saved`, it goes on from there.
  Tail(const std::filesystem::path& path, int64_t start, const TokenFileWriter::Extent* saved)
      : file_(path, saved != nullptr ? File::Mode::kUpdate : File::Mode::kReplace), end_(start) {
    fchmod(file_.descriptor(), S_IRUSR | S_IWUSR);  // some file systems have no modes to set
    if (saved == nullptr) return;
    end_ = saved->bytes;
    read_from(start, [&](std::string_view block) { hash_.add(block); });
    if (hash_.value() != saved->checksum) {
      throw InputError("the unfinished token file ", path, " is damaged");
    }
  }

  const File& file() const { return file_; }
  int64_t size() const { return end_ + std::ssize(pending_); }

  void append(std::string_view bytes) {
    pending_ += bytes;
    if (std::ssize(pending_) >= kMiB) flush();
  }

  template <class Take>
  void read_from(int64_t offset, const Take& take) {
    flush();
    for (std::string block; offset < end_; offset += std::ssize(block)) {
      block.resize(std::min(end_ - offset, kMiB));
      file_.read(offset, {block.data(), std::ssize(block)});
      take(block);
    }
  }

  TokenFileWriter::Extent save() {
    flush();
    file_.sync();
    return {end_, hash_.value()};
  }

 private:
  void flush() {
    file_.write(end_, pending_);
    hash_.add(pending_);
    end_ = size();
    pending_.clear();
  }

  File file_;
  int64_t end_;  // of what the file holds
  std::string pending_;
  Hash hash_;
};

}  // namespace

struct TokenFileWriter::State {
  Tail data;
  Tail index;  // this and the next are files beside it, until finish() moves them behind the data
  Tail dropped;
  Hash digest;  // of the record in progress
};

TokenFileWriter::TokenFileWriter(const std::filesystem::path& path, int64_t vocabulary,
                                 const std::optional<Mark>& from)
    : vocabulary_(vocabulary),
      id_bytes_(vocabulary <= 65536 ? 2 : 4),
      state_(std::make_unique<State>(
          State{{path, token_file::kHeaderBytes, from ? &from->data : nullptr},
                {path.string() + ".index", 0, from ? &from->index : nullptr},
                {path.string() + ".dropped", 0, from ? &from->dropped : nullptr}})),
      record_tokens_(from ? from->record_tokens : 0) {
  check(vocabulary >= 1 && vocabulary <= token_file::kMaxVocabulary, "a vocabulary of ",
        vocabulary);
  state_->data.read_from(state_->data.size() - (record_tokens_ * id_bytes_),
                         [&](std::string_view ids) { state_->digest.add(ids); });
}

TokenFileWriter::~TokenFileWriter() = default;

void TokenFileWriter::append(std::span<const int32_t> ids) {
  std::string packed;
  packed.reserve(ids.size() * id_bytes_);
  for (const int32_t id : ids) {
    check(id >= 0 && id < vocabulary_, "the id ", id, " is outside the vocabulary");
    packed += bytes_of<int32_t>({&id, 1}).substr(0, id_bytes_);  // the low bytes come first
  }
  state_->data.append(packed);
  state_->digest.add(packed);
  record_tokens_ += std::ssize(ids);
}

void TokenFileWriter::end_record(RecordKind kind, Origin origin, std::span<const int32_t> labels,
                                 Link link, std::string_view attachment) {
  const int64_t tokens = std::exchange(record_tokens_, 0);
  check(std::ssize(labels) == (kind == RecordKind::kLabelled ? tokens : 0), labels.size(),
        " labels for ", tokens, " ids");
  check(attachment.empty() || kind == RecordKind::kLabelled, "an attachment needs labels");
  if (tokens == 0) return;
  state_->digest.add(attachment.substr(0, attachment.find('\n')));  // the images' checksums
  const token_file::Entry entry{
      .offset = state_->data.size() - (tokens * id_bytes_),
      .tokens = tokens,
      .line = origin.line,
      .file = origin.file,
      .kind = attachment.empty() ? static_cast<uint16_t>(kind) : token_file::kWithAttachment,
      .link = static_cast<uint16_t>(link),
      .digest = std::exchange(state_->digest, {}).value()};
  state_->data.append(bytes_of(labels));
  if (const int64_t bytes = std::ssize(attachment); bytes > 0) {
    state_->data.append(bytes_of<int64_t>({&bytes, 1}));
    state_->data.append(attachment);
  }
  state_->index.append(bytes_of<token_file::Entry>({&entry, 1}));
}

void TokenFileWriter::append_dropped(std::string_view text) { state_->dropped.append(text); }

TokenFileWriter::Mark TokenFileWriter::save() {
  return {state_->data.save(), state_->index.save(), state_->dropped.save(), record_tokens_};
}

void TokenFileWriter::finish(std::string_view encode_stats) {
  check(record_tokens_ == 0, "a record is still in progress");
  Tail& data = state_->data;
  token_file::Header header{.magic = token_file::kMagic,
                            .version = token_file::kVersion,
                            .id_bytes = narrow<uint32_t>(id_bytes_),
                            .vocabulary = vocabulary_,
                            .records = state_->index.size() / token_file::kEntryBytes,
                            .index_offset = data.size(),
                            .stats_bytes = std::ssize(encode_stats),
                            .dropped_bytes = state_->dropped.size()};
  const auto append_to_data = [&](std::string_view block) { data.append(block); };
  state_->index.read_from(0, append_to_data);
  data.append(encode_stats);
  state_->dropped.read_from(0, append_to_data);
  header.checksum = token_file::checksum_of(header, data.save().checksum);
  data.file().write(0, Buffer{&header, token_file::kHeaderBytes});
  data.file().sync();
  std::filesystem::remove(state_->index.file().path());
  std::filesystem::remove(state_->dropped.file().path());
}

}  // namespace sluice::formats
