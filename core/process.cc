#include "core/process.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <system_error>

#include "sluice/core/error.h"

namespace sluice {
namespace {

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

Process::Process(Launch launch) : own_group_(launch.own_group) {
  std::vector<char*> argv = null_terminated(launch.argv);
  std::vector<char*> variables;
  if (launch.environment) variables = null_terminated(*launch.environment);

  // A launcher may pass this signal on as ignored, and the kernel would then discard the status.
  struct sigaction on_child{};
  sigaction(SIGCHLD, nullptr, &on_child);
  if (on_child.sa_handler == SIG_IGN) static_cast<void>(std::signal(SIGCHLD, SIG_DFL));

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const auto& [theirs, ours] : launch.descriptors) {
    posix_spawn_file_actions_adddup2(&actions, ours, theirs);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  // mpirun sends its SIGUSR1 to a rank's whole group, but it is meant for the rank.
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGUSR1);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes,
                           own_group_ ? POSIX_SPAWN_SETPGROUP : POSIX_SPAWN_SETSIGMASK);
  const int failure = posix_spawnp(&id_, argv[0], &actions, &attributes, argv.data(),
                                   launch.environment ? variables.data() : environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    throw InputError("cannot run ", std::filesystem::path(launch.argv[0]), ": ",
                     std::generic_category().message(failure), ". ", launch.remedy);
  }
}

Process::~Process() {
  if (status_) return;
  kill(own_group_ ? -id_ : id_, SIGKILL);
  reap(/*block=*/true);
}

bool Process::succeeded() {
  reap(/*block=*/true);
  return status_ == 0;
}

bool Process::ended_on(int signal) {
  reap(/*block=*/true);
  const int status = *status_;
  return WIFSIGNALED(status) ? WTERMSIG(status) == signal : WEXITSTATUS(status) == 128 + signal;
}

std::string Process::ending() {
  reap(/*block=*/true);
  const int status = *status_;
  return WIFSIGNALED(status) ? str("on signal ", WTERMSIG(status))
                             : str("with status ", WEXITSTATUS(status));
}

bool Process::reap(bool block) {
  while (!status_) {
    int status = 0;
    const pid_t ended = waitpid(id_, &status, block ? 0 : WNOHANG);
    if (ended == 0) return false;
    if (ended > 0 || errno != EINTR) status_ = status;
  }
  return true;
}

}  // namespace sluice
