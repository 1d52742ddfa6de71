// A Communicator over NCCL, for a GPU's memory. communicators.h declares how to make one.
#include <atomic>
#include <exception>
#include <mutex>
#include <utility>

#include <nccl.h>

#include "core/cuda_device.h"
#include "dist/communicators.h"
#include "sluice/core/error.h"

namespace sluice {
namespace {

void check_nccl(ncclResult_t status, const char* operation) {
  if (status == ncclSuccess) return;
  throw Error("NCCL failed to ", operation, ": ", ncclGetErrorString(status), ". ",
              ncclGetLastError(nullptr), " (NCCL_DEBUG=WARN shows more)");
}

ncclDataType_t reduced_type(Buffer values) {
  check_reducible(values);
  switch (values.dtype) {
    case DType::kFp32:
      return ncclFloat32;
    case DType::kFp64:
      return ncclFloat64;
    case DType::kInt32:
      return ncclInt32;
    default:
      return ncclInt64;
  }
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Communicator& bootstrap, std::unique_ptr<Stream> stream)
      : rank_(bootstrap.rank()), size_(bootstrap.size()), stream_(std::move(stream)) {
    ncclUniqueId id{};
    if (rank_ == 0) check_nccl(ncclGetUniqueId(&id), "open a meeting point");
    bootstrap.broadcast({&id, sizeof(id)}, 0).wait();
    check_nccl(ncclCommInitRank(&comm_, size_, id, rank_), "connect the ranks");
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  // Destroying finishes the queued collectives, but after a failure the peers may never come.
  // Aborting ends their kernels instead, so that the stream can drain.
  ~NcclCommunicator() override {
    if (std::uncaught_exceptions() > 0) {
      ncclCommAbort(comm_);
    } else {
      ncclCommDestroy(comm_);
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  Stream& stream() override { return *stream_; }

  Event all_gather(Buffer whole, Buffer shard) override {
    check_shard(*this, whole, shard);
    return submit("all-gather", whole, [&](cudaStream_t stream) {
      return ncclAllGather(shard.data, whole.data, shard.bytes(), ncclUint8, comm_, stream);
    });
  }

  Event reduce_scatter(Buffer shard, Buffer whole) override {
    check_shard(*this, whole, shard);
    const ncclDataType_t type = reduced_type(whole);
    return submit("reduce-scatter", whole, [&](cudaStream_t stream) {
      return ncclReduceScatter(whole.data, shard.data, shard.elements, type, ncclSum, comm_,
                               stream);
    });
  }

  Event all_reduce(Buffer values, Reduction reduction) override {
    const ncclDataType_t type = reduced_type(values);
    return submit("all-reduce", values, [&](cudaStream_t stream) {
      return ncclAllReduce(values.data, values.data, values.elements, type,
                           reduction == Reduction::kSum ? ncclSum : ncclMax, comm_, stream);
    });
  }

  Event broadcast(Buffer values, int root) override {
    check_root(*this, root);
    return submit("broadcast", values, [&](cudaStream_t stream) {
      return ncclBroadcast(values.data, values.data, values.bytes(), ncclUint8, root, comm_,
                           stream);
    });
  }

  Event exchange(std::span<const Buffer> to, std::span<const Buffer> from) override {
    check_exchange(*this, to, from);
    const std::lock_guard lock(in_use_);
    cudaStream_t stream = cuda_stream_of(*stream_);
    check_nccl(ncclGroupStart(), "start a group");
    for (int peer = 0; peer < size_; ++peer) {
      if (const Buffer out = from[peer]; !out.empty())
        check_nccl(ncclSend(out.data, out.bytes(), ncclUint8, peer, comm_, stream), "send");
      if (const Buffer in = to[peer]; !in.empty())
        check_nccl(ncclRecv(in.data, in.bytes(), ncclUint8, peer, comm_, stream), "receive");
    }
    check_nccl(ncclGroupEnd(), "exchange all-to-all");
    return stream_->record();
  }

  // NCCL does not tell when a collective starts, so this counts those submitted.
  int64_t joined() const override { return joined_; }

  void check_health() const override {
    // NCCL allows one thread at a time. The other may be stuck in it, and then the watchdog must
    // go on.
    const std::unique_lock lock(in_use_, std::try_to_lock);
    if (!lock) return;
    ncclResult_t status = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm_, &status), "report its state");
    if (status != ncclInProgress) check_nccl(status, "finish a collective");
  }

 private:
  template <class Launch>
  Event submit(const char* operation, Buffer payload, const Launch& launch) {
    ++joined_;
    const std::lock_guard lock(in_use_);
    if (!payload.empty()) check_nccl(launch(cuda_stream_of(*stream_)), operation);
    return stream_->record();
  }

  int rank_;
  int size_;
  std::unique_ptr<Stream> stream_;
  ncclComm_t comm_ = nullptr;
  mutable std::mutex in_use_;
  std::atomic<int64_t> joined_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(Communicator& bootstrap,
                                                     std::unique_ptr<Stream> stream) {
  return std::make_unique<NcclCommunicator>(bootstrap, std::move(stream));
}

}  // namespace sluice
