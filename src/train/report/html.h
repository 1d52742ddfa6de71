// HTML in which text cannot become markup: a string is escaped on its way in.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace sluice::train {

class Html {
 public:
  using Attributes = std::vector<std::pair<const char*, std::string>>;

  Html() = default;
  // NOLINTBEGIN(google-explicit-constructor): text is what most elements hold
  Html(const std::string& text);
  Html(const char* text) : Html(std::string(text)) {}
  // NOLINTEND(google-explicit-constructor)

  // For the program's own constants, never for what it has read.
  static Html verbatim(std::string_view markup);
  static Html element(const char* name, const Attributes& attributes, const Html& content = {});

  Html& operator+=(const Html& more) {
    markup_ += more.markup_;
    return *this;
  }
  friend Html operator+(Html left, const Html& right) { return std::move(left += right); }

  const std::string& markup() const { return markup_; }

 private:
  std::string markup_;
};

inline Html tag(const char* name, const Html& content) { return Html::element(name, {}, content); }

inline Html tag(const char* name, const char* css_class, const Html& content) {
  return Html::element(name, {{"class", css_class}}, content);
}

}  // namespace sluice::train
