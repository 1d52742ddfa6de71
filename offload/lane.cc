#include "offload/lane.h"

#include <algorithm>
#include <utility>

namespace sluice {
namespace {

bool on_disk(const Extent& extent) { return !extent.empty() && extent.tier() == Tier::kNvme; }

}  // namespace

bool is_at(const Operand& operand, Tier site) {
  const auto& [from, to, read_ahead, group] = operand;
  if (!from.empty() && from.tier() != site) return false;
  if (!to.empty() && to.tier() != site) return false;
  return from.empty() || to.empty() || from.memory().data == to.memory().data;
}

Lane::Lane(Resources resources) : own_(std::move(resources)) {
  if (own_.store != nullptr && !own_.disk_staging.empty()) {
    port_ = own_.store->open_port(own_.disk_staging);
  }
}

void Lane::run(const Job& job, int64_t first, int64_t count) {
  const std::vector<Piece> pieces = cut(job, first, count);
  try {
    std::ranges::for_each(job.before_read_ahead, &Event::wait);
    read_disk(pieces, /*read_ahead=*/true);
    std::ranges::for_each(job.after, &Event::wait);
    read_disk(pieces, /*read_ahead=*/false);
    stage_in(pieces);
    if (job.kernel) {
      std::vector<Buffer> chunks(pieces.size());
      std::ranges::transform(pieces, chunks.begin(), &Piece::at_site);
      job.kernel(chunks, first, *own_.stream);
    }
    stage_out(pieces);
  } catch (...) {
    settle();
    throw;
  }
}

std::vector<Lane::Piece> Lane::cut(const Job& job, int64_t first, int64_t count) const {
  std::vector<Piece> pieces;
  int64_t used = 0;
  for (const Operand& operand : job.operands) {
    const auto part = [&](const Extent& all) {
      return all.empty() ? all : all.slice(first / operand.group, count / operand.group);
    };
    Piece& piece = pieces.emplace_back(part(operand.from), part(operand.to), operand.read_ahead);
    const Extent chunk = part(extent_of(operand));
    piece.staged = !is_at(operand, own_.site);
    if (!piece.staged) {
      piece.at_site = chunk.memory();
      continue;
    }
    piece.at_site = own_.staging.view(chunk.dtype(), chunk.elements(), used);
    if (on_disk(piece.from) || on_disk(piece.to)) {
      check(port_.has_value(), "a lane has no way to the disk");
      piece.by_disk = own_.disk_staging.view(DType::kByte, footprint(chunk.bytes()), used);
    }
    used += footprint(chunk.bytes());
  }
  return pieces;
}

void Lane::read_disk(const std::vector<Piece>& pieces, bool read_ahead) {
  for (const Piece& piece : pieces) {
    if (port_ && on_disk(piece.from) && piece.read_ahead == read_ahead) {
      port_->read(piece.from, piece.by_disk);
    }
  }
}

void Lane::stage_in(const std::vector<Piece>& pieces) {
  for (const Piece& piece : pieces) {
    if (piece.staged && !piece.from.empty() && !on_disk(piece.from)) {
      copy({own_.site, piece.at_site}, piece.from);
    }
  }
  if (port_) port_->finish();
  for (const Piece& piece : pieces) {
    if (own_.site == Tier::kDevice && on_disk(piece.from)) {
      own_.stream->copy(piece.at_site, piece.by_disk.slice(0, piece.at_site.bytes()));
    }
  }
  finish_copies();
}

void Lane::stage_out(const std::vector<Piece>& pieces) {
  for (const Piece& piece : pieces) {
    if (!piece.staged || piece.to.empty()) continue;
    if (!on_disk(piece.to)) {
      copy(piece.to, {own_.site, piece.at_site});
    } else if (own_.site == Tier::kDevice) {
      own_.stream->copy(piece.by_disk.slice(0, piece.at_site.bytes()), piece.at_site);
    }
  }
  own_.stream->synchronize();
  for (const Piece& piece : pieces) {
    if (port_ && on_disk(piece.to)) port_->write(piece.to, piece.by_disk);
  }
  finish_copies();
  if (port_) port_->finish();

  if (!own_.poison) return;
  for (const Piece& piece : pieces) {
    if (piece.staged) own_.stream->fill(piece.at_site, kPoisonByte);
  }
}

// A device lane's copies are in order with its kernel. A host lane waits for them itself.
void Lane::copy(const Extent& to, const Extent& from) {
  if (own_.site == Tier::kDevice || to.tier() == from.tier()) {
    own_.stream->copy(to.memory(), from.memory());
  } else {
    CopyStream* shared = to.tier() == Tier::kHost ? own_.to_host : own_.to_device;
    copies_.push_back(shared->copy(to.memory(), from.memory()));
  }
}

void Lane::finish_copies() { std::ranges::for_each(std::exchange(copies_, {}), &Event::wait); }

// After a failure: nothing may still be moving through the staging when the next chunk starts.
void Lane::settle() {
  const auto despite_failure = [](const auto& wait) {
    try {
      wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first failure is on its way
    }
  };
  despite_failure([this] { finish_copies(); });
  despite_failure([this] { own_.stream->synchronize(); });
  if (port_) despite_failure([this] { port_->finish(); });
}

}  // namespace sluice
