#pragma once

#include <cstddef>
#include <future>
#include <vector>

namespace onefit {

/// Calls `body(index)` for all indices at once, the first on this thread. It waits for all, and throws the first error.
template <class Body>
void in_parallel(size_t count, const Body& body) {
  std::vector<std::future<void>> others;
  for (size_t index = 1; index < count; ++index) others.push_back(std::async(std::launch::async, body, index));
  body(size_t{0});
  for (std::future<void>& other : others) other.get();
}

}  // namespace onefit
