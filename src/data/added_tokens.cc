#include "src/data/added_tokens.h"

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "src/data/encode/cache.h"
#include "src/data/python.h"
#include "src/data/tokenizer_files.h"

namespace sluice::data {

GrownTokenizer add_tokens(const std::optional<std::string>& tokenizer,
                          const std::vector<std::string>& tokens,
                          const std::optional<std::string>& cache) {
  const std::optional<std::filesystem::path> tokenizer_json = find_tokenizer_json(tokenizer);
  if (!tokenizer_json) {
    throw InputError(
        "model.add_tokens is set, but the model has no tokenizer.json to add them to. ",
        "Set model.tokenizer to a folder with one");
  }
  std::vector<std::string> arguments{to_text(tokens), cache_folder(cache), *tokenizer_json};
  for (const auto& [name, path] : tokenizer_inputs(*tokenizer_json))
    arguments.insert(arguments.end(), {name, path});
  PythonCommand command("add-tokens", arguments);
  return {command.receive(), Json::parse(command.receive())};
}

}  // namespace sluice::data
