#include "core/host_stream.h"

#include <cstring>
#include <utility>

#include "sluice/core/error.h"

namespace sluice {

HostStream::HostStream(Runs runs, Delays delays) : delays_(delays) {
  if (runs == Runs::kOnWorker) worker_ = std::thread([this] { serve(); });
}

HostStream::~HostStream() {
  if (!worker_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  worker_.join();
}

HostStream& HostStream::from(Stream& stream) {
  check(stream.kind() == DeviceKind::kCpu, "host work was given a CUDA stream");
  return dynamic_cast<HostStream&>(stream);
}

void HostStream::submit(std::function<void()> work) {
  const auto pause = delays_.next();
  if (!worker_.joinable()) {
    std::this_thread::sleep_for(pause);
    work();
    return;
  }
  enqueue([this, pause, work = std::move(work)] {
    if (failure_) return;
    std::this_thread::sleep_for(pause);
    try {
      work();
    } catch (...) {
      failure_ = std::current_exception();
    }
  });
}

void HostStream::wait(const Event& event) {
  submit([event] { event.wait(); });
}

Event HostStream::record() {
  const Promise reached;
  if (worker_.joinable()) {
    enqueue([this, reached] { reached.finish(failure_); });
  } else {
    reached.finish();
  }
  return reached.event();
}

void HostStream::copy(Buffer to, Buffer from) {
  check(to.bytes() == from.bytes(), "copying ", from.bytes(), " bytes to ", to.bytes());
  if (to.empty() || to.data == from.data) return;
  submit([to, from] { std::memcpy(to.data, from.data, to.bytes()); });
}

void HostStream::fill(Buffer buffer, uint8_t byte) {
  if (buffer.empty()) return;
  submit([buffer, byte] { std::memset(buffer.data, byte, buffer.bytes()); });
}

void HostStream::enqueue(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  changed_.notify_one();
}

void HostStream::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace sluice
