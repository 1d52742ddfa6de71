#include "src/data/python.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <system_error>

#include <nlohmann/json.hpp>

#include "core/progress.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/log.h"

namespace sluice::data {
namespace {

namespace fs = std::filesystem;

// Replies have a descriptor of their own, because any library may print to standard output.
constexpr int kReplyDescriptor = 3;

enum class Reply : uint8_t { kResult, kWarning, kRefusal, kFailure, kProgress };

// Under -c the search path starts with the working folder, as an empty entry. Replacing that keeps
// the user's files from shadowing the package or anything that it imports.
std::string bootstrap(const char* module) {
  return str("import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; from sluice.",
             module, " import main; main(*sys.argv[2:])");
}

std::string find_interpreter() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): Sluice does not change these variables
  const char* chosen = std::getenv("SLUICE_PYTHON");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  const fs::path own = fs::path(SLUICE_SOURCE_DIR) / ".venv/bin/python";
  std::error_code ignored;
  return fs::exists(own, ignored) ? own.string() : "python3";
}

// The folder that holds the package.
fs::path find_package_root() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): as above
  if (const char* root = std::getenv("SLUICE_PACKAGE_ROOT")) return root;  // set by the package
  std::error_code ignored;
  const fs::path bundle = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  const std::array roots{bundle / "python", fs::path(SLUICE_SOURCE_DIR) / "python"};
  for (const fs::path& root : roots) {
    if (root.is_absolute() && fs::exists(root / "sluice/_data/commands.py", ignored)) return root;
  }
  throw InputError("Sluice's Python package is in neither ", roots[0], " nor ", roots[1],
                   ". Copy the checkout's python folder to the first");
}

}  // namespace

void continue_in_python(const std::vector<std::string>& arguments) {
  std::vector<std::string> words{find_interpreter(), "-c", bootstrap("_command"),
                                 find_package_root()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  execvp(argv[0], argv.data());
  throw InputError("cannot start ", words[0], ": ", errno_text(), ". transformers' layers need ",
                   "Python: run `make build`, or set SLUICE_PYTHON to an interpreter");
}

PythonCommand::PythonCommand(const std::string& command, const std::vector<std::string>& arguments,
                             const std::optional<std::vector<std::string>>& environment)
    : interpreter_(find_interpreter()) {
  // Arguments go through standard input, because a list of files can be too long for exec.
  const File input = File::in_memory("arguments");
  std::string text;
  for (const std::string& argument : arguments) text += argument + '\0';
  input.write(0, text);

  std::array<int, 2> ends{-1, -1};
  const bool paired = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0;
  replies_.reset(fdopen(ends[0], "r"));
  const Stream far_end(fdopen(ends[1], "w"));
  if (!paired || !replies_ || !far_end) throw Error("cannot start Python: ", errno_text());
  // Its standard output goes to our standard error, where it cannot mix with results. Text
  // crosses in UTF-8, whatever the locale.
  process_.emplace(Process::Launch{
      .argv = {interpreter_, "-Xutf8", "-c", bootstrap("_data.commands"), find_package_root(),
               command},
      .descriptors = {{STDIN_FILENO, input.descriptor()},
                      {STDOUT_FILENO, STDERR_FILENO},
                      {kReplyDescriptor, ends[1]}},
      .environment = environment,
      .own_group = environment.has_value(),
      .remedy = "Tokenizers and the hub need Python: run `make build`, or set SLUICE_PYTHON to an "
                "interpreter"});
}

// A failure means that the process has ended, which receive() explains.
void PythonCommand::send(const std::string& request) const {
  const std::string line = request + '\n';
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t count = ::send(fileno(replies_.get()), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return;
    if (count > 0) rest.remove_prefix(count);
  }
}

bool PythonCommand::has_reply(std::chrono::milliseconds within) const {
  pollfd socket{.fd = fileno(replies_.get()), .events = POLLIN, .revents = 0};
  return poll(&socket, 1, static_cast<int>(within.count())) > 0;
}

void PythonCommand::end_requests(std::chrono::milliseconds within) const {
  shutdown(fileno(replies_.get()), SHUT_WR);
  has_reply(within);
}

std::string PythonCommand::receive() {
  std::optional<log::Progress> progress;
  for (;;) {
    Reply kind{};
    uint32_t bytes = 0;
    read(&kind, sizeof kind);
    read(&bytes, sizeof bytes);
    std::string content(bytes, '\0');
    read(content.data(), bytes);
    if (kind == Reply::kResult) return content;
    if (kind == Reply::kRefusal) throw InputError(content);
    if (kind == Reply::kFailure) throw Error(content);
    if (kind == Reply::kWarning) {
      log::warning(content);
      continue;
    }
    const auto report = nlohmann::json::parse(content);
    if (!progress) progress.emplace(report.at(0), report.at(2));
    progress->reach(report.at(1), report.at(2).get<int64_t>());
  }
}

void PythonCommand::read(void* to, size_t bytes) {
  size_t done = 0;
  do {  // NOLINT(cppcoreguidelines-avoid-do-while)
    std::clearerr(replies_.get());
    done += std::fread(static_cast<char*>(to) + done, 1, bytes - done, replies_.get());
  } while (std::ferror(replies_.get()) != 0 && errno == EINTR);
  if (done == bytes) return;
  throw Error("Python (", interpreter_, ") ended before its work was done, ", process_->ending(),
              process_->ended_on(SIGKILL)
                  ? ". The usual cause is a lack of memory. Run again to go on from there"
                  : "");
}

void PythonCommand::Close::operator()(std::FILE* stream) const {
  static_cast<void>(std::fclose(stream));  // nothing is left to flush
}

}  // namespace sluice::data
