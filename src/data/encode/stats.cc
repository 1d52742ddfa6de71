#include "src/data/encode/stats.h"

#include <sstream>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"

namespace sluice::data {

EncodeStats EncodeStats::parse(const std::string& json) {
  EncodeStats stats;
  if (json.empty()) return stats;
  try {
    const Json object = Json::parse(json);
    stats.chats = object.at("chats");
    stats.pairs = object.at("pairs");
    if (const Json& id = object.at("turn_end"); !id.is_null()) stats.turn_end = id.get<int32_t>();
    stats.markers = object.value("markers", stats.markers);
    stats.columns = object.value("columns", stats.columns);
  } catch (const Json::exception& problem) {
    throw InputError("a token file's encode stats are damaged (", problem.what(), ")");
  }
  return stats;
}

std::vector<DroppedRecord> DroppedRecord::listed_in(const formats::TokenFile& file) {
  std::vector<DroppedRecord> records;
  std::istringstream lines{std::string(file.dropped())};
  for (std::string line; std::getline(lines, line);) {
    const Json record = Json::parse(line);
    records.push_back({{record.at(0), record.at(1)}, record.at(2)});
  }
  return records;
}

void DroppedRecord::list_in(formats::TokenFileWriter& writer) const {
  writer.append_dropped(to_text(Json::array({origin.file, origin.line, reason})) + '\n');
}

}  // namespace sluice::data
