#include "src/train/report/html.h"

#include "sluice/core/text.h"

namespace sluice::train {

Html::Html(const std::string& text) {
  constexpr std::string_view kSpecial = "&<>\"'";
  for (const char letter : text) {
    if (kSpecial.find(letter) == std::string_view::npos) {
      markup_ += letter;
    } else {
      markup_ += str("&#", int{letter}, ";");
    }
  }
}

Html Html::verbatim(std::string_view markup) {
  Html html;
  html.markup_ = markup;
  return html;
}

Html Html::element(const char* name, const Attributes& attributes, const Html& content) {
  std::string opening = name;
  for (const auto& [attribute, value] : attributes) {
    opening += str(" ", attribute, "=\"", Html(value).markup_, "\"");
  }
  return verbatim(str("<", opening, ">", content.markup_, "</", name, ">"));
}

}  // namespace sluice::train
