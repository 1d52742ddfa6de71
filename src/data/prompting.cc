#include "src/data/prompting.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "src/data/chat_template.h"
#include "src/data/detokenizer.h"
#include "src/data/encoder.h"
#include "src/data/python.h"
#include "src/data/tokenizer_files.h"

namespace sluice {
namespace {

Prompting as_bytes(const Json& texts) {
  Prompting result{.token_bytes = Detokenizer::table_of_bytes()};
  for (const Json& text : texts) {
    std::vector<int32_t>& ids = result.prompts.emplace_back();
    for (const unsigned char byte : text.get_ref<const std::string&>()) ids.push_back(byte);
  }
  return result;
}

Prompting through_python(const PromptRequest& request, const DataConfig& config) {
  const auto chat_template =
      request.as_chat ? chosen_chat_template(config, request.tokenizer) : std::nullopt;
  const Json arguments{{"encoder", encoder_settings(config, chat_template, request.vocabulary)},
                       {"format", config.format ? Json(name_of(*config.format)) : Json()},
                       {"columns", config.columns},
                       {"prompts", request.prompts},
                       {"as_chat", request.as_chat}};
  PythonCommand command(
      "prompts",
      {to_text(arguments), find_tokenizer_json(request.tokenizer).value_or(kByteTokenizer)});
  const Json reply = Json::parse(command.receive());
  return {reply.at("ids"), reply.at("end_tokens"), command.receive()};
}

}  // namespace

Prompting tokenize_prompts(const PromptRequest& request, const DataConfig& config) {
  require_tokenizer(request.tokenizer, request.vocabulary, "a prompt");
  const bool plain = request.tokenizer == kByteTokenizer &&
                     std::ranges::all_of(request.prompts, [&](const Json& prompt) {
                       return prompt.is_string() && !request.as_chat;
                     });
  Prompting result = plain ? as_bytes(request.prompts) : through_python(request, config);
  for (size_t i = 0; i < result.prompts.size(); ++i) {
    if (!result.prompts[i].empty()) continue;
    throw InputError("the prompt ", to_text(request.prompts[i]),
                     " has no tokens, and this tokenizer ",
                     "has none that begins a text. Give it a word to go on from");
  }
  return result;
}

}  // namespace sluice
