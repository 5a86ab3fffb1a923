// Builds error messages.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace slotmap {

inline void append(std::string& text, std::string_view part) { text += part; }

inline void append(std::string& text, std::integral auto part) { text += std::to_string(part); }

inline void append(std::string& text, std::span<const int64_t> part) {
  text += '[';
  for (size_t i = 0; i < part.size(); ++i) text += (i ? ", " : "") + std::to_string(part[i]);
  text += ']';
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

}  // namespace slotmap
