#include "src/objectives/reward_command.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <regex>
#include <sstream>
#include <thread>

#include <nlohmann/json.hpp>

#include "core/process.h"
#include "sluice/core/error.h"
#include "sluice/core/event.h"
#include "sluice/core/file.h"
#include "sluice/core/json.h"
#include "sluice/core/numeric.h"

namespace sluice::objectives {
namespace {

constexpr int64_t kMaxReplyBytes = 64 * kMiB;
constexpr int kMaxRuns = 3;
constexpr const char* kCommandRemedy =
    "objective.reward.command is a program and its arguments, each a string of its own, with no "
    "shell";

bool is_program(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

bool can_be_run(const std::string& name) {
  if (name.find('/') != std::string::npos) return is_program(name);
  const char* search = std::getenv("PATH");
  std::istringstream folders(search != nullptr ? search : "/bin:/usr/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (is_program(std::filesystem::path(folder) / name)) return true;
  }
  return false;
}

// A name with one of these words between its underscores, or a value with a password in a URL.
bool is_secret(const std::string& variable) {
  static const std::regex name(
      "(^|_)(.*TOKEN|.*KEY|KEYS|.*SECRETS?|.*PASSWORD|PASSWD|PASS|PASSPHRASE|PAT|CREDENTIALS?|"
      "CREDS|"
      "AUTH|COOKIES?|JWT|DSN|WEBHOOK)(_|$)|CONNECTION_STRING",
      std::regex::icase);
  const size_t equals = variable.find('=');
  if (std::regex_search(variable.substr(0, equals), name)) return true;
  const size_t scheme = variable.find("://", equals);
  if (scheme == std::string::npos) return false;
  const size_t end = variable.find_first_of("/@", scheme + 3);
  return end != std::string::npos && variable[end] == '@';
}

// Both ends are files, so neither side can block on the other, however it reads and writes.
// With `forgives`, nothing if a stop signal has ended it.
std::optional<std::string> ask(const std::vector<std::string>& command,
                               const ObjectiveConfig& config, const std::string& lines,
                               const std::function<void()>& waiting, bool forgives) {
  const double timeout = config.reward_timeout;
  const File input = File::in_memory("attempts");
  const File output = File::in_memory("rewards");
  input.write(0, lines);
  Process process(
      {.argv = command,
       .descriptors = {{STDIN_FILENO, input.descriptor()}, {STDOUT_FILENO, output.descriptor()}},
       .environment = environment_without_secrets(config),
       .own_group = true,
       .remedy = kCommandRemedy});
  const std::string name = "the reward command " + to_text(command);
  for (const double deadline = seconds_now() + timeout;
       output.size() <= kMaxReplyBytes && !process.has_ended();) {
    if (seconds_now() > deadline) {
      throw Error(name, " has not ended after ", timeout, " s. Mend it, or raise ",
                  "objective.reward_timeout");
    }
    waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  if (output.size() > kMaxReplyBytes) {
    throw Error(name, " has printed more than ", format_bytes(kMaxReplyBytes),
                "; expected a short line for each completion");
  }
  const auto ended_on = [&](int signal) { return process.ended_on(signal); };
  if (forgives && std::ranges::any_of(std::array{SIGUSR1, SIGTERM, SIGINT, SIGHUP}, ended_on))
    return std::nullopt;
  if (!process.succeeded()) throw Error(name, " has ended ", process.ending());
  std::string reply(output.size(), '\0');
  output.read(0, {reply.data(), std::ssize(reply)});
  return reply;
}

std::vector<double> parse_rewards(const std::string& reply) {
  std::vector<double> rewards;
  std::istringstream lines(reply);
  for (std::string line; std::getline(lines, line);) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    const Json json = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    const Json reward = json.is_object() ? json.value("reward", Json()) : json;
    if (!reward.is_number()) {
      throw Error("the reward command has printed ", to_text(line.substr(0, 120)),
                  " for completion ", rewards.size() + 1,
                  R"(; expected a finite number, or {"reward": NUMBER}. )",
                  "Print anything else to standard error");
    }
    rewards.push_back(reward);
  }
  return rewards;
}

}  // namespace

std::vector<std::string> environment_without_secrets(const ObjectiveConfig& config) {
  const std::vector<std::string>& wanted = config.reward_secrets;
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    const bool is_wanted = std::ranges::count(wanted, variable.substr(0, variable.find('='))) > 0;
    if (is_wanted || !is_secret(variable)) variables.push_back(variable);
  }
  return variables;
}

RewardFunction make_reward_command(const std::vector<std::string>& command,
                                   const ObjectiveConfig& config,
                                   const std::function<void()>& waiting) {
  if (!can_be_run(command.at(0))) {
    throw InputError("there is no program ", to_text(command[0]), " to run. ", kCommandRemedy);
  }
  return [command, &config, waiting](std::span<const Attempt> attempts) {
    std::string lines;
    for (const auto& [prompt, completion, answer, truncated] : attempts) {
      lines += to_text({{"prompt", prompt},
                        {"completion", completion},
                        {"answer", answer},
                        {"truncated", truncated}}) +
               "\n";
    }
    // Slurm signals every process of a job, and this step must still end for the run to be saved.
    std::optional<std::string> reply;
    for (int runs = 1; !reply; ++runs)
      reply = ask(command, config, lines, waiting, runs < kMaxRuns);
    return parse_rewards(*reply);
  };
}

}  // namespace sluice::objectives
