// A view of an array that someone else owns, and appending one array to another.
#pragma once

#include <cstdint>
#include <vector>

namespace mxrec {

template <class T>
struct Span {
  T* data = nullptr;
  int64_t size = 0;

  constexpr Span() = default;
  constexpr Span(T* data, int64_t size) : data(data), size(size) {}
  template <class U>
  Span(const std::vector<U>& items) : data(items.data()), size(items.size()) {}

  bool empty() const { return size == 0; }
  T& operator[](int64_t i) const { return data[i]; }
  T* begin() const { return data; }
  T* end() const { return data + size; }
};

template <class T, class Items>
void Append(std::vector<T>& all, const Items& more) {
  all.insert(all.end(), more.begin(), more.end());
}

}  // namespace mxrec
