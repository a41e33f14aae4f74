// Reflection over the fields of an aggregate.
#pragma once

#include <type_traits>

namespace onefit {

struct AnyField {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

template <class T, class... Fields>
constexpr int count_fields() {
  if constexpr (requires { T{Fields{}..., AnyField{}}; }) {
    return count_fields<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

#define ONEFIT_FIELDS(count, ...)    \
  if constexpr (kCount == (count)) { \
    auto& [__VA_ARGS__] = value;     \
    visit(__VA_ARGS__);              \
  }

/// Calls `visit` with all the fields of an aggregate.
template <class T, class Visit>
void with_fields([[maybe_unused]] T& value, [[maybe_unused]] const Visit& visit) {
  constexpr int kCount = count_fields<std::remove_const_t<T>>();
  static_assert(kCount <= 16);
  ONEFIT_FIELDS(1, a)
  ONEFIT_FIELDS(2, a, b)
  ONEFIT_FIELDS(3, a, b, c)
  ONEFIT_FIELDS(4, a, b, c, d)
  ONEFIT_FIELDS(5, a, b, c, d, e)
  ONEFIT_FIELDS(6, a, b, c, d, e, f)
  ONEFIT_FIELDS(7, a, b, c, d, e, f, g)
  ONEFIT_FIELDS(8, a, b, c, d, e, f, g, h)
  ONEFIT_FIELDS(9, a, b, c, d, e, f, g, h, i)
  ONEFIT_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  ONEFIT_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  ONEFIT_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  ONEFIT_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  ONEFIT_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  ONEFIT_FIELDS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  ONEFIT_FIELDS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
}

#undef ONEFIT_FIELDS

}  // namespace onefit
