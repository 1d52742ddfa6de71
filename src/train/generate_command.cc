#include "src/train/generate_command.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>
#include <utility>

#include "sluice/core/log.h"
#include "src/data/chat_template.h"
#include "src/data/prompt_file.h"
#include "src/data/tokenizer_files.h"
#include "src/train/generation_config.h"
#include "src/train/generator.h"

namespace sluice {
namespace {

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

}  // namespace

GenerateCommand::GenerateCommand(World& world, GenerateOptions options)
    : world_(world),
      options_(std::move(options)),
      config_(Config::for_generating(options_.model, options_.overrides)) {
  if (options_.prompts.empty() == !options_.prompt_file) {
    throw InputError("give either --prompt TEXT or --prompts FILE");
  }
}

GenerateCommand::~GenerateCommand() = default;

void GenerateCommand::run(std::ostream& out, std::ostream& remarks) {
  ready_ = std::make_unique<Preparation>(world_, config_);
  world_.together([&] { fall_back_on_bytes(); });
  const Prompting prompting = read_prompts();
  config_.samples.sampling = choose_sampling();
  load_model(prompting);

  const Generator generator(*worker_, config_.samples.sampling, prompting);
  const bool has_text = !prompting.detokenizer.empty();
  const bool streams = !options_.as_json && !options_.prompt_file && prompting.prompts.size() == 1;
  TextStream stream(out);
  const double began = seconds_now();
  const std::vector<Completion> completions =
      generator.complete(prompting.prompts, RandomKey(options_.seed), [&](int32_t token) {
        if (streams) stream.add(generator.detokenizer().text({&token, 1}));
      });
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
void GenerateCommand::fall_back_on_bytes() {
  ModelSource& source = ready_->source;
  const bool has_none = !find_tokenizer_json(source.tokenizer);
  if (!config_.model.tokenizer && has_none && ready_->architecture.vocabulary == kByteVocabulary) {
    source.tokenizer = kByteTokenizer;
  }
  if (source.tokenizer != kByteTokenizer || config_.data.chat_template) return;
  const auto folder = source.adapters.empty() ? source.weights : source.adapters.back();
  if (folder && std::filesystem::exists(*folder / kChatTemplateFile)) {
    config_.data.chat_template = *folder / kChatTemplateFile;
  }
}

Prompting GenerateCommand::read_prompts() {
  std::vector<GivenPrompt> given;
  world_.together([&] {
    if (options_.prompt_file)
      given = read_prompt_file(*options_.prompt_file, ready_->architecture.vocabulary);
  });
  for (const std::string& text : options_.prompts) given.push_back({.content = text});

  Json texts = Json::array();
  for (const auto& [content, tokens] : given) {
    if (tokens.empty()) texts.push_back(content);
  }
  Prompting prompting = ready_->tokenize(texts, !options_.raw && ready_->has_chat_template());
  const std::vector<Tokens> tokenized = std::exchange(prompting.prompts, {});
  auto next = tokenized.begin();
  for (const auto& [text, tokens] : given)
    prompting.prompts.push_back(tokens.empty() ? *next++ : tokens);
  return prompting;
}

// The flags are generate()'s arguments. Any of sampling's own asks for sampling.
SamplingConfig GenerateCommand::choose_sampling() const {
  Json settings = Json::parse(world_.on_first_rank([&] {
    if (options_.ignores_generation_config) return std::string("{}");
    return to_text(generation_config_of(ready_->origin.config, ready_->origin.generation));
  }));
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

  SamplingConfig sampling;
  world_.together([&] { sampling = read_generation_config(settings); });
  std::ranges::copy(options_.suppress, std::back_inserter(sampling.suppress_tokens));
  sampling.stop_tokens = options_.stop;
  return sampling;
}

void GenerateCommand::load_model(const Prompting& prompting) {
  const SamplingConfig& sampling = config_.samples.sampling;
  const int64_t positions = ready_->architecture.max_positions;
  const int64_t limit = std::min(positions, sampling.max_length.value_or(positions));
  world_.together([&] {
    require_room_to_complete(
        prompting.prompts, limit,
        limit < positions ? "the generation config's max_length, which --max-tokens overrides,"
                          : "the model's limit");
  });
  const int64_t longest = std::ssize(std::ranges::max(prompting.prompts, {}, &Tokens::size));
  config_.data.sequence_length = std::min(longest + sampling.max_new_tokens, limit);
  ready_->build_model(Preparation::Use::kGenerating);

  PlanRequest request = config_.plan_request();
  request.generation = {std::ssize(prompting.prompts), config_.train.generation_batch,
                        /*is_frequent=*/true};
  ready_->plan_for(request);
  if (!ready_->plan.generation.gathered) {
    log::warning("the weights do not fit the device gathered, so they are streamed for each token");
  }
  if (!ready_->source.weights)
    log::warning(options_.model, " is only a config, so the weights are random");
  worker_ = std::make_unique<Worker>(*ready_);
  worker_->load(nullptr, Worker::Parts::kWeights);
}

}  // namespace sluice
