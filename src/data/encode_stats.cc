#include "src/data/encode_stats.h"

#include <sstream>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"

namespace sluice {

EncodeStats EncodeStats::parse(const std::string& json) {
  EncodeStats notes;
  if (json.empty()) return notes;
  try {
    const Json object = Json::parse(json);
    notes.chats = object.at("chats");
    notes.pairs = object.at("pairs");
    if (const Json& id = object.at("turn_end"); !id.is_null()) notes.turn_end = id.get<int32_t>();
    notes.markers = object.value("markers", notes.markers);
  } catch (const Json::exception& problem) {
    throw InputError("a token file's notes are damaged (", problem.what(), ")");
  }
  return notes;
}

std::vector<DroppedRecord> DroppedRecord::listed_in(const TokenFile& file) {
  std::vector<DroppedRecord> records;
  std::istringstream lines{std::string(file.dropped())};
  for (std::string line; std::getline(lines, line);) {
    const Json record = Json::parse(line);
    records.push_back({{record.at(0), record.at(1)}, record.at(2)});
  }
  return records;
}

void DroppedRecord::list_in(TokenFileWriter& writer) const {
  writer.append_dropped(to_text(Json::array({origin.file, origin.line, reason})) + '\n');
}

}  // namespace sluice
