// A tensor's sizes or strides.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

namespace slotmap {

// An eager call makes dozens of these, so the usual ranks stay off the heap.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes)) {}
  explicit Shape(std::span<const int64_t> sizes) {
    for (const int64_t size : sizes) push_back(size);
  }

  void push_back(int64_t size) {
    if (size_ == few_.size()) many_.assign(few_.begin(), few_.end());
    size_ < few_.size() ? void(few_[size_] = size) : many_.push_back(size);
    ++size_;
  }

  size_t size() const { return size_; }
  const int64_t* begin() const { return many_.empty() ? few_.data() : many_.data(); }
  const int64_t* end() const { return begin() + size_; }
  int64_t operator[](size_t dim) const { return begin()[dim]; }
  bool operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

 private:
  size_t size_ = 0;
  std::array<int64_t, 5> few_{};
  std::vector<int64_t> many_;
};

}  // namespace slotmap
