#include "src/cli/job_check.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <vector>

#include <c10/util/ScopeExit.h>
#include <nlohmann/json.hpp>

#include "core/host.h"
#include "dist/transport.h"
#include "dist/watchdog.h"
#include "sluice/core/file.h"
#include "sluice/core/log.h"
#include "sluice/offload/arena.h"
#include "src/models/architecture.h"
#include "src/plan/probe/links.h"
#include "src/plan/probe/machine.h"
#include "src/runtime/first_rank.h"
#include "src/train/run.h"

namespace sluice::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kReportName = "sluice-doctor.json";
constexpr std::chrono::seconds kLongestWait{120};

std::string per_second(double bytes) { return format_bytes(std::llround(bytes)) + "/s"; }

// `expected` says what an element should hold afterwards, if anything, when all had start_value().
struct CollectiveCheck {
  const char* name;
  plan::Collective run;
  std::function<std::optional<int64_t>(int64_t slice, int64_t place)> expected;
};

int64_t start_value(int64_t rank, int64_t slice, int64_t place) {
  return (((rank + 1) * (place + 1)) + slice) % 251;  // so that fp32 sums them exactly
}

// An all-gather by way of messages between all pairs.
Event send_own_slice(Communicator& group, Buffer whole, Buffer own) {
  std::vector<Buffer> to(group.size());
  std::vector from(group.size(), own);
  for (int peer = 0; peer < group.size(); ++peer)
    to[peer] = whole.slice(peer * own.elements, own.elements);
  to[group.rank()] = from[group.rank()] = {};
  return group.exchange(to, from);
}

std::vector<CollectiveCheck> collective_checks(int rank, int size) {
  const auto sum = [size](int64_t slice, int64_t place) {
    int64_t total = 0;
    for (int peer = 0; peer < size; ++peer) total += start_value(peer, slice, place);
    return total;
  };
  return {
      {"all-gather", &Communicator::all_gather,
       [](int64_t slice, int64_t place) { return start_value(slice, slice, place); }},
      {"reduce-scatter",
       [](Communicator& group, Buffer whole, Buffer own) {
         return group.reduce_scatter(own, whole);
       },
       [=](int64_t slice, int64_t place) {
         return slice == rank ? std::optional(sum(slice, place)) : std::nullopt;
       }},
      {"all-reduce",
       [](Communicator& group, Buffer whole, Buffer /*own*/) {
         return group.all_reduce(whole, Reduction::kSum);
       },
       sum},
      {"broadcast",
       [](Communicator& group, Buffer whole, Buffer /*own*/) { return group.broadcast(whole, 0); },
       [](int64_t slice, int64_t place) { return start_value(0, slice, place); }},
      {"all-to-all", send_own_slice,
       [](int64_t slice, int64_t place) { return start_value(slice, slice, place); }}};
}

bool gives_right_result(Device& device, Communicator& group, const CollectiveCheck& check) {
  const int64_t each = ceil_div(kMiB, group.size());
  std::vector<float> values(each * group.size());
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = static_cast<float>(start_value(group.rank(), i / each, i % each));
  const Buffer on_host{values.data(), std::ssize(values), DType::kFp32};
  const Arena arena(device, Tier::kDevice, on_host.bytes());
  const Buffer whole = arena.extent().memory().view(DType::kFp32, on_host.elements);
  group.stream().copy(whole, on_host);
  check.run(group, whole, whole.slice(group.rank() * each, each));
  group.stream().copy(on_host, whole);
  group.stream().synchronize();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const std::optional<int64_t> expected = check.expected(i / each, i % each);
    if (expected && values[i] != static_cast<float>(*expected)) return false;
  }
  return true;
}

// The losses of a few steps of a tiny model, which is also saved. Only the first rank has them.
std::vector<double> train_tiny_model(World& world, DeviceKind device, int rows,
                                     const fs::path& output) {
  const fs::path folder = output.parent_path();
  const std::vector<std::string> settings{"output=" + to_text(output.string()),
                                          "model.path=" + to_text((folder / "model.json").string()),
                                          "data.train=random",
                                          "data.sequence_length=32",
                                          "train.steps=10",
                                          str("train.global_batch=", rows),
                                          str("train.device=", name_of(device)),
                                          "train.precision=fp32",
                                          "optimizer.lr=0.003",
                                          "export.at_end=false"};
  train::Run(world, config::Config::load(folder / "empty.json", settings, world.size()))
      .train(nullptr);
  std::vector<double> losses;
  std::istringstream lines(world.rank() == 0 ? read_file(output / "metrics.jsonl", kMiB) : "");
  for (std::string line; std::getline(lines, line);) {
    if (const Json event = Json::parse(line); event["event"] == "step")
      losses.push_back(event["loss"]);
  }
  return losses;
}

class JobCheck {
 public:
  JobCheck(World& world, Device& device) : world_(world), device_(device) {}

  void compare_ranks(const Json& traits, const Json& rates) {
    Json& ranks = report_["ranks"];
    const Json own{{"host", host_name()}, {"traits", traits}, {"rates", rates}};
    for (const std::string& text : world_.all_gather(to_text(own)))
      ranks.push_back(Json::parse(text));
    const std::vector<std::string> odd = odd_ranks(ranks);
    report_["odd_ranks"] = odd;
    log::info("All ", world_.size(), " ranks have measured the same at once",
              odd.empty() ? ", and are alike" : "");
    std::ranges::for_each(odd, log::warning<std::string>);
  }

  void check_collectives() {
    Watchdog watchdog(world_, kLongestWait);
    watchdog.note(0, "connecting to the other ranks");
    const std::shared_ptr<Communicator> group = world_.connect(device_);
    log::info("Collectives, with what each rank receives");
    for (const CollectiveCheck& check : collective_checks(world_.rank(), world_.size())) {
      watchdog.note(0, check.name);
      const bool is_right = gives_right_result(device_, *group, check);
      world_.together([&] {
        if (!is_right) throw Error("the ", check.name, " gives a wrong result");
      });
      add_rate(check.name, plan::measure_collective(world_, device_, *group, check.run));
    }
    watchdog.note(0, "measuring the links between the ranks");
    const plan::Machine machine = plan::probe_machine(world_, device_, {});
    const plan::Rates rates = plan::with_measured_links(world_, device_, machine);
    if (machine.members_on_a_node(machine.ranks) > 1)
      add_rate("within a node", rates.node_collective_bytes);
    if (machine.spans_nodes()) add_rate("between nodes", rates.network_bytes);
  }

  void check_folder(const fs::path& folder) {
    const auto file_of = [&](int rank) { return folder / str("rank-", rank); };
    runtime::on_first_rank(world_, [&] {
      if (!fs::is_directory(folder.parent_path()))
        throw Error("--shared is ", folder.parent_path(), ", but there is no such folder");
      fs::create_directory(folder);
    });
    world_.together([&] {
      if (!fs::exists(folder)) {
        throw Error(host_name(), " does not see ", folder, ", which the first rank has made. All ",
                    "nodes must share the folder of a run's output. Name one with --shared");
      }
      replace_file(file_of(world_.rank()), "");
    });
    world_.together([&] {
      const int next = (world_.rank() + world_.local_size()) % world_.size();
      if (!fs::exists(file_of(next)))
        throw Error(host_name(), " does not see the file that rank ", next, " has written into ",
                    folder);
    });
    log::info("All ranks share ", folder.parent_path());
  }

  void check_training(const fs::path& folder) {
    constexpr double kTolerance = 1e-4;
    runtime::on_first_rank(world_, [&] {
      replace_file(folder / "empty.json", "{}");
      replace_file(folder / "model.json", to_text(models::tiny_model_config()));
    });
    const int rows = 2 * world_.size();
    log::set_level(log::Level::kWarning);
    const auto restore = c10::make_scope_exit([&] {
      if (world_.rank() == 0) log::set_level(log::Level::kInfo);
    });
    const std::vector<double> together =
        train_tiny_model(world_, device_.kind(), rows, folder / "all");
    runtime::on_first_rank(world_, [&] {
      World alone{std::unique_ptr<Transport>()};
      const std::vector<double> expected =
          train_tiny_model(alone, device_.kind(), rows, folder / "one");
      report_["losses"] = {{"all ranks", together}, {"one rank", expected}};
      const auto is_close = [](double a, double b) { return std::abs(a - b) <= kTolerance; };
      if (!std::ranges::equal(together, expected, is_close)) {
        throw Error("a tiny run has the losses ", join(together), " on all ranks, but ",
                    join(expected), " on one");
      }
    });
  }

  // Returns whether `check` has passed.
  bool attempt(const std::function<void()>& check) {
    try {
      check();
      return true;
    } catch (const Error& error) {
      if (!world_.is_shared(error)) throw;
      if (world_.rank() == 0) log::error(error.what());
      report_["faults"].push_back(error.what());
      return false;
    }
  }

  void write_report() {
    runtime::on_first_rank(world_, [&] { replace_file(kReportName, to_text(report_, 2) + '\n'); });
    log::info("All of this is in ", kReportName, ", which can be sent with a bug report");
  }

 private:
  void add_rate(const char* name, double bytes) {
    log::info("  ", std::left, std::setw(22), name, per_second(bytes));
    report_["bytes_per_second"][name] = bytes;
  }

  World& world_;
  Device& device_;
  Json report_{{"faults", Json::array()}};
};

}  // namespace

std::vector<std::string> odd_ranks(const Json& ranks) {
  std::vector<std::string> found;
  const auto add = [&](size_t rank, const auto&... parts) {
    found.push_back(str("rank ", rank, " on ", ranks[rank]["host"].get<std::string>(), parts...));
  };
  const auto median = [&](const char* kind, const std::string& key) {
    std::vector<Json> values;
    for (const Json& rank : ranks) values.push_back(rank[kind][key]);
    std::ranges::sort(values, std::less<>());
    return values[values.size() / 2];
  };
  for (const auto& trait : ranks[0]["traits"].items()) {
    const Json usual = median("traits", trait.key());
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      if (const Json& own = ranks[rank]["traits"][trait.key()]; own != usual)
        add(rank, " is odd: its ", trait.key(), " is ", to_text(own), ", not ", to_text(usual));
    }
  }
  for (const auto& rate : ranks[0]["rates"].items()) {
    const double usual = median("rates", rate.key());
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      if (const double share = ranks[rank]["rates"][rate.key()].get<double>() / usual;
          share < 2.0 / 3)
        add(rank, " is slow: its ", rate.key(), " is ", std::lround(100 * share),
            "% of the median");
    }
  }
  return found;
}

bool check_job(World& world, Device& device, const Json& traits,
               const std::function<Json()>& measure_rates, const fs::path& shared) {
  const fs::path folder = world.broadcast(
      (fs::absolute(shared) / str("sluice-doctor-", getpid())).lexically_normal().string());
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    if (world.rank() == 0) fs::remove_all(folder, ignored);
  });
  JobCheck check(world, device);
  const bool has_rates = check.attempt([&] { check.compare_ranks(traits, measure_rates()); });
  const bool can_talk = check.attempt([&] { check.check_collectives(); });
  const bool is_sound = check.attempt([&] { check.check_folder(folder); }) && can_talk &&
                        check.attempt([&] { check.check_training(folder); });
  if (is_sound) log::info("A tiny run gives the same losses on all ranks as on one");
  check.write_report();
  return has_rates && is_sound;
}

}  // namespace sluice::cli
