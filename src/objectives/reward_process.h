#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "src/data/python.h"
#include "src/objectives/config.h"
#include "src/objectives/judge.h"

namespace sluice::objectives {

// The Python process in which the run's reward functions live, and the `number` reward. It works
// while the model goes on decoding. `waiting` is called again and again by whatever waits for it.
class RewardProcess {
 public:
  // An InputError if a function is missing, or takes a column that `check` lacks.
  RewardProcess(const ObjectiveConfig& config, const RewardRequest& check,
                std::function<void()> waiting);
  RewardProcess(const RewardProcess&) = delete;
  RewardProcess& operator=(const RewardProcess&) = delete;
  ~RewardProcess();

  // These two never wait. They keep a failure for finish(), since other ranks may be decoding.
  void submit(const RewardRequest& request);
  void advance();

  // The scores of all that has been submitted since the last time, by place.
  std::map<int64_t, Score> finish();

 private:
  struct Call {
    std::string request;
    std::vector<int64_t> places;
  };

  void send_first();
  void take_reply();
  void await_reply(double seconds);

  double timeout_;
  std::function<void()> waiting_;
  data::PythonCommand python_;
  std::deque<Call> calls_;  // the process has the first
  double sent_at_ = 0;
  std::map<int64_t, Score> scores_;
  std::exception_ptr failure_;
};

}  // namespace sluice::objectives
