// A SwapStore on systems that really refuse things. Each test confines a child process of its own.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <functional>
#include <iostream>

#include <gmock/gmock.h>

#include "tests/offload/swapping.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr int kCannotConfine = 77;

// Leaves the child unless a step of its confinement has `worked`.
void need(bool worked, const char* what) {
  if (worked) return;
  std::cerr << "cannot " << what << " here: " << errno_text();
  std::_Exit(kCannotConfine);
}

// Only this process and its children see it, and it goes with them.
void mount_privately(const char* type, const std::string& folder, const char* options = "") {
  need(unshare(CLONE_NEWNS) == 0 && mount("none", "/", "", MS_REC | MS_PRIVATE, nullptr) == 0 &&
           mount(type, folder.c_str(), type, 0, options) == 0,
       "mount a file system");
}

// As Docker's default profile does.
void block_io_uring() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{rules.size(), rules.data()};
  need(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0,
       "install a seccomp filter");
}

// Root may lock any amount, so it becomes `nobody`.
void limit_locked_memory(rlim_t bytes) {
  constexpr uid_t kNobody = 65534;
  const rlimit limit{bytes, bytes};
  need(setrlimit(RLIMIT_MEMLOCK, &limit) == 0 && (geteuid() != 0 || setuid(kNobody) == 0),
       "limit locked memory");
  need(!io_uring_obstacle(), "use io_uring");
}

auto says_once(const std::string& text) {
  return ::testing::Truly([text](const std::string& all) {
    return all.find(text) != std::string::npos && all.find(text) == all.rfind(text);
  });
}

class ConfinedSwapTest : public ::testing::Test {
 protected:
  // Runs `work` in a child, and matches all that it wrote to standard error or threw.
  static void expect_output(const std::function<void()>& work,
                            const ::testing::Matcher<std::string>& matcher) {
    ::testing::internal::CaptureStderr();
    const pid_t child = fork();
    if (child == 0) {
      try {
        work();
      } catch (const Error& error) {
        std::cerr << "threw: " << error.what();
      }
      std::_Exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    const std::string output = ::testing::internal::GetCapturedStderr();
    if (WIFEXITED(status) && WEXITSTATUS(status) == kCannotConfine) GTEST_SKIP() << output;
    EXPECT_EQ(status, 0) << output;
    EXPECT_THAT(output, matcher);
  }

  // Through two ports.
  void swap_and_report() const {
    SwapStore store({folder}, 3 * kMiB);
    const bool intact = round_trips(store);
    std::cerr << (intact ? "intact by " : "damaged by ") << name_of(store.method());
  }

  ScratchFolder scratch;
  std::string folder = scratch.path();
};

TEST_F(ConfinedSwapTest, UsesThreadsWhereIoUringIsBlocked) {
  expect_output(
      [&] {
        block_io_uring();
        swap_and_report();
      },
      AllOf(says_once("io_uring cannot be used (Operation not permitted)"),
            HasSubstr("intact by threads")));
}

TEST_F(ConfinedSwapTest, DoesWithoutBuffersThatCannotBeRegistered) {
  std::filesystem::permissions(folder, std::filesystem::perms::all);
  expect_output(
      [&] {
        limit_locked_memory(kMiB);
        swap_and_report();
      },
      AllOf(says_once("ulimit -l"), HasSubstr("intact by io_uring")));
}

TEST_F(ConfinedSwapTest, UsesThreadsOnceRingsRunOut) {
  expect_output(
      [&] {
        need(!io_uring_obstacle(), "use io_uring");
        SwapStore store({folder}, kMiB);
        block_io_uring();
        if (round_trips(store)) std::cerr << "intact";
      },
      AllOf(says_once("io_uring gives no more queues"), HasSubstr("intact")));
}

TEST_F(ConfinedSwapTest, UsesThePageCacheWhereThereIsNoDirectIo) {
  expect_output(
      [&] {
        mount_privately("ramfs", folder);
        swap_and_report();
      },
      AllOf(says_once("has no direct I/O"), says_once("is on ramfs"), HasSubstr("intact")));
}

TEST_F(ConfinedSwapTest, WarnsOfTmpfs) {
  expect_output(
      [&] {
        mount_privately("tmpfs", folder);
        swap_and_report();
      },
      AllOf(says_once("is on tmpfs"), HasSubstr(folder), HasSubstr("intact")));
}

TEST_F(ConfinedSwapTest, RefusesADiskThatIsTooSmallAtTheStart) {
  expect_output(
      [&] {
        mount_privately("tmpfs", folder, "size=2m");
        swap_and_report();
      },
      AllOf(HasSubstr("threw: cannot reserve 3.00 MiB"), HasSubstr(folder),
            HasSubstr("No space left on device")));
}

TEST_F(ConfinedSwapTest, CountsADiskOnceAndIsHeldToTheFullest) {
  expect_output(
      [&] {
        const std::string small = folder + "/small";
        mount_privately("tmpfs", folder, "size=8m");
        std::filesystem::create_directory(small);
        mount_privately("tmpfs", small, "size=1m");
        std::cerr << swap_capacity({folder + "/a", folder + "/b"}) / kMiB << " and "
                  << swap_capacity({folder, small}) / kMiB;
      },
      "8 and 2");
}

TEST_F(ConfinedSwapTest, LeavesNeitherNameNorSpaceAfterKill9) {
  expect_output(
      [&] {
        mount_privately("tmpfs", folder, "size=8m");
        const pid_t trainer = fork();
        if (trainer == 0) {
          SwapStore store({folder}, 3 * kMiB);
          if (round_trips(store)) std::cerr << free_disk_bytes(folder) / kMiB << " MiB free, ";
          raise(SIGKILL);
        }
        waitpid(trainer, nullptr, 0);
        std::cerr << "then " << free_disk_bytes(folder) / kMiB;
        if (std::filesystem::is_empty(folder)) std::cerr << " and no file";
      },
      HasSubstr("5 MiB free, then 8 and no file"));
}

}  // namespace
}  // namespace sluice
