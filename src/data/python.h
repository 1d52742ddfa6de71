// Runs the package python/sluice, which holds what needs Python's libraries: tokenizers,
// chat templates, tables and the hub client. Its channel.py is the other end of this file.
#pragma once

#include <chrono>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/process.h"

namespace sluice::data {

// One command of the package, in a process that does not outlive this object. The interpreter is
// $SLUICE_PYTHON, else the one in the checkout's .venv, else python3.
class PythonCommand {
 public:
  // With an `environment`, it is for users' code: it gets only those variables, and whatever it
  // starts ends with it.
  PythonCommand(const std::string& command, const std::vector<std::string>& arguments,
                const std::optional<std::vector<std::string>>& environment = std::nullopt);

  // One line, for a command that serves requests. It must have answered the one before.
  void send(const std::string& request) const;
  // Whether it has begun to reply or has ended, which it is given that long to do.
  bool has_reply(std::chrono::milliseconds within) const;
  // Tells it that no more will come, and gives it that long to end by itself.
  void end_requests(std::chrono::milliseconds within) const;
  // The command's next result. Logs its warnings and progress on the way, and throws its refusal of
  // the user's input as an InputError and its own failure as an Error.
  std::string receive();

 private:
  struct Close {
    void operator()(std::FILE* stream) const;
  };
  using Stream = std::unique_ptr<std::FILE, Close>;

  void read(void* to, size_t bytes);

  std::string interpreter_;
  Stream replies_;  // a socket, which takes the requests too
  // A command sends a result only when the work behind it is done, so ending it loses nothing.
  std::optional<Process> process_;
};

// Turns this process into Python, which runs the `sluice` command with these arguments from the
// start. A launcher's signals and connections stay with it.
[[noreturn]] void continue_in_python(const std::vector<std::string>& arguments);

}  // namespace sluice::data
