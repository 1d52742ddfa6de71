#include "src/generate/generator.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "src/data/chat_template.h"
#include "src/data/tokenizer_files.h"
#include "src/generate/batcher.h"
#include "src/runtime/first_rank.h"

namespace sluice::generate {
namespace {

std::vector<Completion> of_all_ranks(World& world, const std::vector<Completion>& own) {
  Json list = Json::array();
  for (const auto& [tokens, truncated] : own) list.push_back(Json::array({tokens, truncated}));
  std::vector<Completion> all;
  for (const std::string& text : world.all_gather(to_text(list))) {
    for (const Json& item : Json::parse(text)) all.push_back({item[0], item[1]});
  }
  return all;
}

}  // namespace

void require_room_to_complete(std::span<const Tokens> prompts, int64_t length,
                              const std::string& limit) {
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (std::ssize(prompts[i]) < length) continue;
    throw InputError("prompt ", i + 1, " has ", prompts[i].size(), " tokens, which leaves no room ",
                     "for more: ", limit, " is ", length, ". Shorten the prompt");
  }
}

bool has_chat_template(const runtime::FoundModel& model, const data::DataConfig& config) {
  return config.chat_template || data::has_own_template(model.source.tokenizer);
}

data::Prompting tokenize_for(World& world, const runtime::FoundModel& model,
                             const data::DataConfig& config, const Json& prompts, bool as_chat) {
  const std::optional<std::string>& tokenizer = model.source.tokenizer;
  data::Prompting found;
  const Json ids = runtime::on_first_rank(world, [&] {
    if (!prompts.empty() || tokenizer == data::kByteTokenizer ||
        data::find_tokenizer_json(tokenizer)) {
      found = data::tokenize_prompts(
          {prompts, as_chat, tokenizer, model.architecture.embedding.vocabulary,
           model.architecture.takes_images},
          config);
    }
    for (const int64_t id : model.origin.end_tokens())
      found.end_tokens.push_back(narrow<int32_t>(id));
    return Json::array({found.prompts, found.end_tokens, found.attachments});
  });
  return {ids[0], ids[1], world.broadcast(found.token_bytes), ids[2]};
}

Generator::Generator(runtime::ModelRunner& runner, SamplingConfig sampling,
                     const data::Prompting& prompting)
    : runner_(runner), sampling_(std::move(sampling)), detokenizer_(prompting.token_bytes) {
  std::ranges::copy(prompting.end_tokens, std::back_inserter(sampling_.stop_tokens));
}

std::vector<Completion> Generator::complete(std::span<const Tokens> prompts, RandomKey key,
                                            const Listener& listener,
                                            std::span<const std::string> attachments) const {
  World& world = runner_.world();
  engine::ScheduleDriver& driver = runner_.runtime().driver();
  std::vector<Completion> own;
  const auto run = [&] {
    const runtime::Share share(std::ssize(prompts), world.rank(), world.size());
    Batcher batcher(runner_, sampling_, detokenizer_, {prompts, attachments, share, key}, listener);
    for (;;) {
      // While weights are streamed, every pass needs the shards of the ranks that have finished.
      double busy = batcher.is_busy() ? 1 : 0;
      if (!driver.is_gathered()) world.all_reduce({&busy, 1}, Reduction::kMax);
      if (busy == 0) break;
      runner_.note("generating");
      batcher.pass();
    }
    own = batcher.completions();
  };
  runner_.runtime().plan().generation.gathered ? driver.with_weights_gathered(run) : run();
  std::vector<Completion> completions = of_all_ranks(world, own);
  const auto is_broken = [](const Completion& it) { return it.tokens.back() == kernels::kNoToken; };
  if (const auto broken = std::ranges::find_if(completions, is_broken);
      broken != completions.end()) {
    world.together([&] {
      throw Error("the model's logits for prompt ", broken - completions.begin() + 1, " are not ",
                  "finite. Its weights have diverged, or are too large for ",
                  runner_.layout().precision_name());
    });
  }
  return completions;
}

}  // namespace sluice::generate
