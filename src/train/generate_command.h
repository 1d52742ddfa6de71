// The `generate` command. No LibTorch.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "sluice/dist/world.h"
#include "src/train/config.h"

namespace sluice {

class Preparation;
class Worker;
struct Prompting;

struct GenerateOptions {
  std::string model;
  std::vector<std::string> overrides;
  std::vector<std::string> prompts;
  std::optional<std::string> prompt_file;
  bool raw = false;
  bool as_json = false;
  uint64_t seed = 0;
  bool ignores_generation_config = false;
  // Where these five are empty, the model's generation config decides.
  std::optional<int64_t> max_tokens;
  std::optional<double> repetition_penalty;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::vector<int64_t> suppress;
  std::vector<int64_t> stop;
};

// Every rank has one. As with a Trainer, abort instead of destroying it after one rank's failure.
class GenerateCommand {
 public:
  GenerateCommand(World& world, GenerateOptions options);
  ~GenerateCommand();

  // The first rank writes completions to `out`, and their speed to `remarks`.
  void run(std::ostream& out, std::ostream& remarks);

 private:
  void fall_back_on_bytes();
  Prompting read_prompts();
  SamplingConfig choose_sampling() const;
  void load_model(const Prompting& prompting);

  World& world_;
  GenerateOptions options_;
  Config config_;
  std::unique_ptr<Preparation> ready_;
  std::unique_ptr<Worker> worker_;
};

}  // namespace sluice
