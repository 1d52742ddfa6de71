// `sluice generate`.
#include <algorithm>
#include <bit>
#include <cmath>
#include <iostream>
#include <iterator>
#include <memory>
#include <utility>

#include "core/fields.h"
#include "src/cli/command.h"
#include "src/data/chat_template.h"
#include "src/data/tokenizer_files.h"
#include "src/generate/generation_config.h"
#include "src/generate/generator.h"
#include "src/plan/planner.h"
#include "src/plan/probe/machine.h"
#include "src/runtime/first_rank.h"
#include "src/train/model_options.h"

namespace sluice::cli {
namespace {

struct GenerateOptions {
  std::string model;
  std::vector<std::string> overrides;
  std::vector<std::string> prompts;
  std::optional<std::string> prompt_file;
  std::vector<std::string> images;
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

// No native layers take images.
config::Config config_of(const GenerateOptions& options) {
  config::Config config = config::Config::for_generating(options.model, options.overrides);
  if (!options.images.empty() && !config.model.implementation) {
    config.model.implementation = models::Implementation::kTransformers;
  }
  return config;
}

// Every rank has one. As with a Run, abort instead of destroying it after one rank's failure.
class GenerateCommand {
 public:
  GenerateCommand(World& world, GenerateOptions options);

  // The first rank writes completions to `out`, and their speed to `remarks`.
  void run(std::ostream& out, std::ostream& remarks);
  static bool has_begun() { return false; }  // it changes nothing

 private:
  void fall_back_on_bytes(runtime::FoundModel& found);
  data::Prompting read_prompts(const runtime::FoundModel& found) const;
  generate::SamplingConfig choose_sampling(const runtime::ModelOrigin& origin) const;
  void start(runtime::FoundModel found, const data::Prompting& prompting);

  World& world_;
  GenerateOptions options_;
  config::Config config_;
  std::unique_ptr<Device> device_;
  std::optional<runtime::LoadedModel> model_;
  std::optional<runtime::ModelRunner> runner_;
};

// Writes text as it comes, but never half a character.
class TextStream {
 public:
  explicit TextStream(std::ostream& out) : out_(out) {}

  void add(const std::string& bytes) {
    pending_ += bytes;
    if (!ends_within_character()) flush();
  }
  void flush() { out_ << valid_utf8(std::exchange(pending_, {})) << std::flush; }

 private:
  // A character's first byte has as many leading ones as it has bytes; the others have one.
  bool ends_within_character() const {
    for (int tail = 1; tail <= std::min<int64_t>(3, std::ssize(pending_)); ++tail) {
      const int ones = std::countl_one(static_cast<unsigned char>(pending_.end()[-tail]));
      if (ones != 1) return ones > tail;
    }
    return false;
  }

  std::ostream& out_;
  std::string pending_;
};

GenerateCommand::GenerateCommand(World& world, GenerateOptions options)
    : world_(world), options_(std::move(options)), config_(config_of(options_)) {
  if (options_.prompts.empty() == !options_.prompt_file) {
    throw InputError("give either --prompt TEXT or --prompts FILE");
  }
  if (!options_.images.empty() && (options_.prompt_file || options_.raw)) {
    throw InputError(
        "--image goes with --prompt, and needs the chat template. In a file of prompts, ",
        "give each record its images");
  }
}

void GenerateCommand::run(std::ostream& out, std::ostream& remarks) {
  device_ = world_.open_device(config_.train.device);
  runtime::FoundModel found = runtime::find_model(world_, train::model_request(config_));
  world_.together([&] { fall_back_on_bytes(found); });
  const data::Prompting prompting = read_prompts(found);
  config_.samples.sampling = choose_sampling(found.origin);
  start(std::move(found), prompting);

  const generate::Generator generator(*runner_, config_.samples.sampling, prompting);
  const bool has_text = !prompting.token_bytes.empty();
  const bool streams = !options_.as_json && !options_.prompt_file && prompting.prompts.size() == 1;
  TextStream stream(out);
  const double began = seconds_now();
  const std::vector<generate::Completion> completions =
      generator.complete(prompting.prompts, RandomKey(options_.seed),
                         {.on_token =
                              [&](int32_t token) {
                                if (streams) stream.add(generator.detokenizer().text({&token, 1}));
                              }},
                         prompting.attachments);
  const double seconds = seconds_now() - began;
  if (world_.rank() > 0) return;

  int64_t tokens = 0;
  for (const auto& [ids, truncated] : completions) {
    tokens += std::ssize(ids);
    const Json text = has_text ? Json(generator.detokenizer().text(ids)) : Json();
    stream.add(streams ? "\n"
                       : to_text({{"completion", text}, {"ids", ids}, {"truncated", truncated}}) +
                             "\n");
  }
  remarks << "Generated " << format_count(tokens) << " token(s) in " << format_fixed(seconds, 3)
          << " s: " << format_count(std::llround(static_cast<double>(tokens) / seconds))
          << " tokens/s\n";
}

// A model that was trained on bytes is saved with no tokenizer, but perhaps with a chat template.
void GenerateCommand::fall_back_on_bytes(runtime::FoundModel& found) {
  runtime::ModelSource& source = found.source;
  const bool has_none = !data::find_tokenizer_json(source.tokenizer);
  if (!config_.model.tokenizer && has_none &&
      found.architecture.embedding.vocabulary == data::kByteVocabulary) {
    source.tokenizer = data::kByteTokenizer;
  }
  if (source.tokenizer != data::kByteTokenizer || config_.data.chat_template) return;
  const auto folder = source.adapters.empty() ? source.weights : source.adapters.back();
  if (folder && std::filesystem::exists(*folder / data::kChatTemplateFile)) {
    config_.data.chat_template = *folder / data::kChatTemplateFile;
  }
}

data::Prompting GenerateCommand::read_prompts(const runtime::FoundModel& found) const {
  std::vector<data::GivenPrompt> given;
  world_.together([&] {
    if (options_.prompt_file)
      given =
          data::read_prompt_file(*options_.prompt_file, found.architecture.embedding.vocabulary);
  });
  for (const std::string& text : options_.prompts) {
    given.push_back({.content = options_.images.empty()
                                    ? Json(text)
                                    : Json{{"prompt", text}, {"images", options_.images}}});
  }

  Json texts = Json::array();
  for (const auto& [content, tokens] : given) {
    if (tokens.empty()) texts.push_back(content);
  }
  data::Prompting prompting =
      generate::tokenize_for(world_, found, config_.data, texts,
                             !options_.raw && generate::has_chat_template(found, config_.data));
  const std::vector<generate::Tokens> tokenized = std::exchange(prompting.prompts, {});
  std::vector<std::string> attachments = std::exchange(prompting.attachments, {});
  attachments.resize(tokenized.size());
  size_t next = 0;
  for (const auto& [text, tokens] : given) {
    prompting.attachments.push_back(tokens.empty() ? attachments[next] : "");
    prompting.prompts.push_back(tokens.empty() ? tokenized[next++] : tokens);
  }
  return prompting;
}

// The flags are generate()'s arguments. Any of sampling's own asks for sampling.
generate::SamplingConfig GenerateCommand::choose_sampling(
    const runtime::ModelOrigin& origin) const {
  Json settings = runtime::on_first_rank(world_, [&] {
    return options_.ignores_generation_config
               ? Json::object()
               : data::generation_config_of(origin.config, origin.settings);
  });
  const auto pass = [&](const char* key, const auto& flag) {
    if (flag) settings[key] = *flag;
  };
  pass("max_new_tokens", options_.max_tokens);
  pass("repetition_penalty", options_.repetition_penalty);
  pass("temperature", options_.temperature);
  pass("top_k", options_.top_k);
  pass("top_p", options_.top_p);
  if (options_.temperature || options_.top_k || options_.top_p) {
    settings["do_sample"] = options_.temperature != 0;
  }

  generate::SamplingConfig sampling;
  world_.together([&] { sampling = generate::read_generation_config(settings); });
  std::ranges::copy(options_.suppress, std::back_inserter(sampling.suppress_tokens));
  sampling.stop_tokens = options_.stop;
  return sampling;
}

void GenerateCommand::start(runtime::FoundModel found, const data::Prompting& prompting) {
  const generate::SamplingConfig& sampling = config_.samples.sampling;
  const int64_t positions = found.architecture.max_positions;
  const int64_t limit = std::min(positions, sampling.max_length.value_or(positions));
  world_.together([&] {
    generate::require_room_to_complete(
        prompting.prompts, limit,
        limit < positions ? "the generation config's max_length, which --max-tokens overrides,"
                          : "the model's limit");
  });
  const int64_t longest =
      std::ssize(std::ranges::max(prompting.prompts, {}, &generate::Tokens::size));
  config_.data.sequence_length = std::min(longest + sampling.max_new_tokens, limit);
  model_ =
      train::load_model_for(world_, *device_, config_, std::move(found), train::Use::kGenerating);

  plan::PlanRequest request = config_.plan_request();
  request.generation = {std::ssize(prompting.prompts), config_.train.generation_batch,
                        /*is_frequent=*/true};
  const plan::Machine machine = plan::probe_machine(world_, *device_, config_.memory);
  plan::Plan plan;
  world_.together([&] { plan = plan::make_plan(model_->layout(), machine, request); });
  if (!plan.generation.gathered && !plan.autograd) {
    log::warning("the weights do not fit the device gathered, so they are streamed for each token");
  }
  if (!model_->source.weights)
    log::warning(options_.model, " is only a config, so the weights are random");
  runner_.emplace(world_, *device_, *model_, plan, train::runtime_settings(config_));
  runner_->load_initial();
}

// Holds a flag to what the config key of the same meaning allows.
template <class T>
CLI::Validator as_in(const Codec<T>& codec) {
  const auto problem = [codec](const std::string& text) {
    const Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    const bool valid = codec.read(value) || codec.read(Json::parse("0" + text, nullptr, false));
    return valid ? "" : str(text, " is not ", codec.expected);
  };
  return {problem, ""};
}

void add_generate_flags(CLI::App& command, GenerateOptions& options) {
  command
      .add_option("MODEL", options.model,
                  "A hub name, a Hugging Face or PEFT folder, or a checkpoint")
      ->required();
  command.add_option("key=value", options.overrides,
                     "Settings such as train.device and memory.weights");
  command.add_option("--prompt", options.prompts, "A text to complete; may be repeated")
      ->allow_extra_args(false);
  command.add_option("--prompts", options.prompt_file, "A file of them, in JSON Lines");
  command
      .add_option("--image", options.images, "A file to show before each --prompt; may be repeated")
      ->allow_extra_args(false);
  command.add_flag("--raw", options.raw, "Leave out the chat template");
  command
      .add_option("--max-tokens", options.max_tokens,
                  "The most in a completion; the model's own, or else 256")
      ->check(as_in(codec::integer(1, generate::SamplingConfig::kMaxNewTokens)));
  command.add_flag("--no-generation-config", options.ignores_generation_config,
                   "Take nothing but the end tokens from the model's generation_config.json");
  command
      .add_option("--repetition-penalty", options.repetition_penalty,
                  "1 is none. This and the next three are the model's own by default")
      ->check(as_in(codec::number({.max = 1e3, .excludes_min = true})));
  command.add_option("--temperature", options.temperature, "0 is greedy")
      ->check(as_in(codec::number({.max = 1e3})));
  command
      .add_option("--top-k", options.top_k, "Sample among this many likeliest tokens; 0 for all")
      ->check(as_in(codec::integer(0)));
  command
      .add_option("--top-p", options.top_p,
                  "Sample among the likeliest tokens with this much probability")
      ->check(as_in(codec::number({.max = 1, .excludes_min = true})));
  command.add_option("--seed", options.seed, "Decides what is sampled")
      ->check(as_in(codec::seed()));
  command
      .add_option("--suppress", options.suppress,
                  "Ids of tokens never to sample, with commas between")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(as_in(codec::integer(0)));
  command.add_option("--stop", options.stop, "Ids of more tokens that end a completion")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(as_in(codec::integer(0)));
  command.add_flag("--json", options.as_json, "Print JSON Lines, as for several prompts");
}

}  // namespace

void add_generate(CLI::App& app, int& status) {
  const auto options = std::make_shared<GenerateOptions>();
  CLI::App* command =
      app.add_subcommand("generate", "Complete prompts, alone or under mpirun or srun");
  add_generate_flags(*command, *options);
  command->callback([options, &status] {
    start_python_if_needed([&] { return implementation_for(config_of(*options)); });
    log::set_level(log::Level::kWarning);  // progress would share standard output
    const auto run = [](GenerateCommand& work) {
      work.run(std::cout, std::cerr);
      return kExitDone;
    };
    status = on_all_ranks<GenerateCommand>([&](int /*ranks*/) { return *options; }, run);
  });
}

}  // namespace sluice::cli
