// Lets tests/python hold the data and formats layers against Python's own libraries.
//
//   data_driver rows TOKENIZER VOCABULARY [data.key=value ...]   one JSON line a row
//   data_driver records TOKENIZER VOCABULARY [data.key=value ...]   one a segment
//   data_driver dropped TOKENIZER VOCABULARY [data.key=value ...]   dropped.jsonl
//   data_driver locate NAME all|description
//   data_driver export-tokenizer TOKENIZER FOLDER
//   data_driver copy-weights FROM TO MAX_FILE_BYTES              through fp32, to the same types

#include <iostream>
#include <string>
#include <vector>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "sluice/core/log.h"
#include "src/data/corpus.h"
#include "src/data/hub.h"
#include "src/formats/weight_files.h"

namespace sluice::data {
namespace {

void print_rows(const std::vector<std::string>& arguments) {
  DataConfig config;
  Fields fields;
  config.declare(fields);
  for (size_t i = 3; i < arguments.size(); ++i) fields.apply_override(arguments[i]);
  CorpusContext context{arguments.at(1), std::stoll(arguments.at(2))};
  const std::string ticket = prepare_corpus(config, context);
  context.sequence_length = config.sequence_length.value_or(
      automatic_sequence_length(needed_row_length(context, ticket), /*model_limit=*/INT32_MAX));
  const std::string dropped = review_corpus(config, context, ticket);
  if (arguments[0] == "dropped") {
    std::cout << dropped;
    return;
  }
  if (arguments[0] == "records") {
    for (const auto& [ids, labels] : first_segments(config, context, ticket, INT64_MAX)) {
      std::cout << to_text({{"input_ids", ids}, {"labels", labels}}) << '\n';
    }
    return;
  }
  const Corpus corpus = open_corpus(config, context, ticket);
  for (int64_t i = 0; i < corpus.train->counts().rows; ++i) {
    const Row row = corpus.train->row(i);
    std::cout << to_text({{"tokens", row.tokens}, {"targets", row.targets}}) << '\n';
  }
}

void copy_weights(const std::string& from, const std::string& to, int64_t max_file_bytes) {
  const formats::WeightReader reader(from);
  std::vector<formats::TensorSpec> specs;
  for (const std::string& name : reader.names()) {
    specs.push_back({name, reader.find(name)->dtype.value(), reader.find(name)->shape});
  }
  const formats::WeightWriter writer(to, specs, max_file_bytes);
  for (const formats::TensorSpec& spec : specs) {
    std::vector<float> values(reader.find(spec.name)->elements());
    const Buffer buffer{values.data(), std::ssize(values), DType::kFp32};
    reader.read(spec.name, 0, buffer);
    writer.write(spec.name, 0, buffer);
  }
}

void run(const std::vector<std::string>& arguments) {
  const std::string& command = arguments.at(0);
  if (command == "rows" || command == "records" || command == "dropped") {
    print_rows(arguments);
  } else if (command == "locate") {
    const HubFiles files = arguments.at(2) == "all" ? HubFiles::kAll : HubFiles::kDescription;
    std::cout << locate_model(arguments.at(1), files, "model.path").string();
  } else if (command == "export-tokenizer") {
    write_files(arguments.at(2), read_tokenizer(arguments.at(1)));
  } else {
    check(command == "copy-weights", "there is no command ", command);
    copy_weights(arguments.at(1), arguments.at(2), std::stoll(arguments.at(3)));
  }
}

}  // namespace
}  // namespace sluice::data

int main(int argc, char** argv) {
  try {
    sluice::log::set_level(sluice::log::Level::kWarning);
    sluice::data::run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& problem) {
    std::cerr << problem.what() << '\n';
    return dynamic_cast<const sluice::InputError*>(&problem) != nullptr ? 2 : 1;
  }
}
