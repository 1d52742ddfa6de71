// Who speaks
//
// The first rank hears from all, so it alone judges them, and the job ends with one message. The
// others judge only its silence. Of those the last rank speaks, as the least likely to share its
// node; the rest give that one time to do so.

#include "dist/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/host.h"
#include "dist/heartbeat.h"
#include "dist/mailbox.h"
#include "sluice/core/error.h"
#include "sluice/core/log.h"

namespace sluice {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;
using Clock = std::chrono::steady_clock;
using Phase = Heartbeat::Phase;

constexpr int kFailedStatus = 1;
constexpr Seconds kLongestBeat = 500ms;
constexpr Seconds kClosingPoll = 2ms;
constexpr Seconds kLastActionLimit = 5s;
constexpr Seconds kTimeToAbort = kLastActionLimit + 10s;  // launchers take seconds to kill ranks

Buffer bytes_of(Heartbeat& beat) {
  static_assert(std::is_trivially_copyable_v<Heartbeat>);
  return {&beat, sizeof(beat)};
}

}  // namespace

// The watchdog's thread.
class Watchdog::Patrol {
 public:
  // What the other threads ask of it.
  struct Orders {
    std::vector<std::pair<Device*, const Communicator*>> watched;
    std::function<void(const std::string&)> last_action;
    bool closing = false;
    std::optional<Clock::time_point> leave_by;  // set when this rank has failed
  };

  Patrol(World& world, Seconds timeout)
      : world_(world),
        timeout_(timeout),
        period_(std::min(timeout / 20, kLongestBeat)),
        beats_(world.size()),
        contacts_(contacts_of(world)) {
    check(timeout > 0s, "a timeout of ", timeout.count(), " seconds");
    own().host = Heartbeat::Text(host_name());
    if (world.size() > 1)
      mailbox_.emplace(dynamic_cast<MpiSession&>(*world.transport()), sizeof(Heartbeat));
    thread_ = std::jthread([this] { run(); });
  }

  Activity& activity() { return activity_; }

  template <class Change>
  void order(const Change& change) {
    const std::lock_guard lock(mutex_);
    change(orders_);
    ordered_.notify_one();
  }

 private:
  // A rank with which this one trades heartbeats.
  struct Contact {
    int rank = 0;
    Seconds heard_at{};
    bool dismissed = false;  // it has been sent this rank's last heartbeat
  };

  static std::vector<Contact> contacts_of(const World& world) {
    if (world.rank() > 0) return {Contact{.rank = 0}};
    std::vector<Contact> contacts;
    for (int rank = 1; rank < world.size(); ++rank) contacts.push_back({.rank = rank});
    return contacts;
  }

  Heartbeat& own() { return beats_[world_.rank()]; }

  void run() {
    Orders orders;
    while (true) {
      try {
        take_pulse(review(orders), orders);
        listen();
        speak(orders.closing);
        if (may_leave(orders)) return;
        if (const auto hang = find_hang(); hang && !orders.leave_by) throw Error(*hang);
      } catch (const std::exception& failure) {
        if (orders.leave_by) return;  // this rank is about to report a failure of its own
        end_job(failure.what(), orders);
      }
      rest(orders.closing);
    }
  }

  // Renews `orders`, and reviews this rank's activity.
  Activity::Report review(Orders& orders) {
    // Under the lock, or the events of a device that has just been watched could be queried from a
    // thread that is not attached to it.
    const std::lock_guard lock(mutex_);
    orders = orders_;
    for (const auto& [device, group] : orders.watched) device->attach_thread();
    return activity_.review();
  }

  void take_pulse(const Activity::Report& report, const Orders& orders) {
    Heartbeat& beat = own();
    if (report.progress != beat.progress) progress_at_ = now_;
    beat.phase = Phase::kWorking;
    beat.failed = orders.leave_by.has_value();
    beat.progress = report.progress;
    beat.step = report.step;
    beat.what = Heartbeat::Text(report.what);
    beat.collectives = world_.agreements().joined();
    for (const auto& [device, group] : orders.watched) {
      beat.collectives += group->joined();
      try {
        group->check_health();
      } catch (const Error& failure) {
        throw Error(describe_rank(world_.rank(), beat), " has lost the others: ", failure.what());
      }
    }
    if (orders.closing) beat.phase = Phase::kDone;
  }

  void listen() {
    Heartbeat beat;
    while (const auto sender = mailbox_ ? mailbox_->collect(bytes_of(beat)) : std::nullopt) {
      if (beat.progress != beats_[*sender].progress) progress_at_ = now_;
      if (beat.failed) quiet_until_ = now_ + kTimeToAbort;
      beats_[*sender] = beat;
      contacts_[std::max(0, *sender - 1)].heard_at = now_;
    }
  }

  // The first rank says that it is done only once all are, so it keeps watch to the end, and no
  // heartbeat is left unreceived when MPI is finalized.
  void speak(bool closing) {
    const bool last = closing && (world_.rank() > 0 || contacts_are_done());
    if (!last && now_ < next_beat_at_) return;
    next_beat_at_ = now_ + (period_ / 2);
    Heartbeat beat = own();
    beat.phase = last ? Phase::kDone : Phase::kWorking;
    for (Contact& contact : contacts_) {
      if (contact.dismissed) continue;
      contact.dismissed = mailbox_->post(contact.rank, bytes_of(beat)) && last;
    }
  }

  bool is_done(const Contact& contact) const { return beats_[contact.rank].phase == Phase::kDone; }

  bool contacts_are_done() const {
    return std::ranges::all_of(contacts_, [&](const Contact& contact) { return is_done(contact); });
  }

  bool may_leave(const Orders& orders) {
    if (orders.leave_by && Clock::now() > *orders.leave_by) return true;
    return orders.closing && contacts_are_done() &&
           std::ranges::all_of(contacts_, &Contact::dismissed) &&
           (!mailbox_ || mailbox_->all_left());
  }

  // See "Who speaks".
  std::optional<std::string> find_hang() const {
    if (now_ < quiet_until_) return std::nullopt;
    const bool first = world_.rank() == 0;
    const bool speaks = first || world_.rank() == world_.size() - 1;
    const Seconds patience = speaks ? timeout_ : timeout_ + kTimeToAbort;
    // A rank that stops takes the job's progress with it, and either clock may run out first.
    const bool standstill = first && beats_[0].progress > 0 && now_ - progress_at_ > timeout_;
    const Seconds silence = standstill ? timeout_ / 2 : patience;

    for (const Contact& contact : contacts_) {
      if (is_done(contact) || now_ - contact.heard_at <= silence) continue;
      return str(describe_rank(contact.rank, beats_[contact.rank]), " has not answered for ",
                 format_duration((now_ - contact.heard_at).count()),
                 ": its process is stopped, or its node is cut off");
    }
    if (!standstill) return std::nullopt;
    return describe_standstill(beats_, timeout_.count()) +
           ". If it is only slow, raise train.timeout";
  }

  [[noreturn]] void end_job(const std::string& message, const Orders& orders) {
    log::error(message);
    // On a thread of its own, because it may need the very disk that hangs.
    const auto last_words = std::async(std::launch::async, [&] {
      try {
        announce_abort();
        if (orders.last_action) orders.last_action(message);
      } catch (const std::exception& failure) {
        log::error("after that: ", failure.what());
      }
    });
    last_words.wait_for(kLastActionLimit);
    world_.abort(kFailedStatus);
  }

  // Or the others would take this rank's coming silence for a second failure.
  void announce_abort() {
    own().failed = true;
    for (const Contact& contact : contacts_) mailbox_->post(contact.rank, bytes_of(own()));
  }

  // Only time in which this thread could run counts, so a job survives being suspended as a whole.
  void rest(bool closing) {
    std::unique_lock lock(mutex_);
    ordered_.wait_for(lock, closing ? kClosingPoll : period_,
                      [&] { return orders_.closing != closing; });
    const Clock::time_point woke = Clock::now();
    const Seconds slept = woke - std::exchange(woke_, woke);
    now_ += std::min(slept, 4 * period_);
    // The others may have given this rank up, and mpirun wakes a stopped rank before it kills it.
    if (slept > timeout_ / 2) quiet_until_ = now_ + kTimeToAbort;
  }

  World& world_;
  Seconds timeout_;
  Seconds period_;
  Activity activity_;

  std::mutex mutex_;
  std::condition_variable ordered_;
  Orders orders_;

  // The thread's alone.
  std::optional<Mailbox> mailbox_;  // none for a single rank
  std::vector<Heartbeat> beats_;    // the latest, by rank
  std::vector<Contact> contacts_;
  Clock::time_point woke_ = Clock::now();
  Seconds now_{};  // see rest()
  Seconds progress_at_{};
  Seconds next_beat_at_{};
  Seconds quiet_until_{};

  std::jthread thread_;  // last, because it uses the rest
};

Watchdog::Watchdog(World& world, Seconds timeout) {
  if (world.size() == 1 || dynamic_cast<MpiSession*>(world.transport()) != nullptr) {
    patrol_ = std::make_unique<Patrol>(world, timeout);
  }
}

Watchdog::~Watchdog() {
  if (!patrol_) return;
  patrol_->order([](Patrol::Orders& orders) {
    orders.closing = true;
    if (std::uncaught_exceptions() > 0) orders.leave_by = Clock::now() + MpiSession::kGrace;
  });
}

void Watchdog::note(int64_t step, std::string what) {
  if (patrol_) patrol_->activity().note(step, std::move(what));
}

void Watchdog::track(std::string what, Event done) {
  if (patrol_) patrol_->activity().track(std::move(what), std::move(done));
}

void Watchdog::watch(Device& device, const Communicator& group) {
  if (!patrol_) return;
  patrol_->order([&](Patrol::Orders& orders) { orders.watched.emplace_back(&device, &group); });
}

void Watchdog::set_last_action(std::function<void(const std::string& message)> action) {
  if (!patrol_) return;
  patrol_->order([&](Patrol::Orders& orders) { orders.last_action = std::move(action); });
}

}  // namespace sluice
