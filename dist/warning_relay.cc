#include "dist/warning_relay.h"

#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "sluice/core/log.h"

namespace sluice {

WarningRelay::WarningRelay(int rank) : rank_(rank) {
  if (rank > 0) log::set_level(log::Level::kWarning);
  log::filter_warnings([this](std::string_view text) {
    const std::lock_guard lock(mutex_);
    warnings_.emplace(text);
    return rank_ == 0;
  });
}

WarningRelay::~WarningRelay() {
  log::filter_warnings(nullptr);
  if (rank_ == 0) return;
  for (const std::string& text : warnings_) log::warning("on rank ", rank_, ": ", text);
}

bool WarningRelay::has_news() const {
  const std::lock_guard lock(mutex_);
  return rank_ > 0 && !warnings_.empty();
}

std::string WarningRelay::take_news() {
  const std::lock_guard lock(mutex_);
  std::string news;
  if (rank_ == 0) return news;
  for (const std::string& text : std::exchange(warnings_, {})) news += text + '\0';
  return news;
}

void WarningRelay::print(std::span<const std::string> news) {
  std::map<std::string, std::vector<size_t>> ranks_of;
  for (size_t rank = 0; rank < news.size(); ++rank) {
    std::istringstream all(news[rank]);
    for (std::string text; std::getline(all, text, '\0');) ranks_of[text].push_back(rank);
  }
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(ranks_of, [&](const auto& it) { return !warnings_.insert(it.first).second; });
  }
  for (const auto& [text, ranks] : ranks_of) {
    log::warning("on rank ", ranks[0],
                 ranks.size() > 1 ? str(" and ", ranks.size() - 1, " more") : "", ": ", text);
  }
}

}  // namespace sluice
