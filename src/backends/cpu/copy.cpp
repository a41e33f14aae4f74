// Ops that fill, copy, gather and scatter rows.
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

template <class T>
VECTORISED void fill_row(const FillRandom& op, int64_t row) {
  T* out = op.out.row<T>(row);
  const uint64_t key = derive_key(op.key, op.first_row + row);
  const auto cols = static_cast<int>(op.out.cols);
  const auto first = static_cast<int>(op.first_col);
  const float mean = op.mean;
  const float radius = op.radius;
#pragma omp simd
  for (int i = 0; i < cols; ++i) store(out[i], uniform_element(key, first + i, mean, radius));
}

}  // namespace

void run(const Context& context, const Fill& op) {
  context.pool.split(op.out.bytes(), 1,
                     [&op](int64_t begin, int64_t end) { std::memset(op.out.data + begin, op.byte, end - begin); });
}

void run(const Context& context, const FillRandom& op) {
  with_element(op.out.dtype,
               [&]<class T>(T) { context.for_rows(op.out, [&op](int64_t row) { fill_row<T>(op, row); }); });
}

void run(const Context& context, const Copy& op) {
  if (!is_float(op.out.dtype)) {
    return context.for_rows(op.out, [&op](int64_t row) {
      std::memcpy(op.out.row<std::byte>(row), op.in.row<std::byte>(row), op.in.cols * size_of(op.in.dtype));
    });
  }
  with_element(op.out.dtype, [&]<class To>(To) {
    with_element(op.in.dtype, [&]<class From>(From) {
      context.for_rows(op.out, [&op](int64_t row) {
        convert(op.out.row<To>(row), op.in.row<From>(row), op.in.cols, op.scale, op.add);
      });
    });
  });
}

void run(const Context& /*context*/, const FlagOverflow& op) {
  for (int64_t row = 0; row < op.in.rows; ++row) {
    const std::span values(op.in.row<F16>(row), op.in.cols);
    if (!std::ranges::all_of(values, [](F16 x) { return std::isfinite(widen(x)); })) *op.flag.row<int32_t>() = op.mark;
  }
}

void run(const Context& context, const Transfer& op) {
  context.pool.split(op.out.bytes(), 1, [&op](int64_t begin, int64_t end) {
    std::memcpy(op.out.data + begin, op.in.data + begin, end - begin);
  });
}

void run(const Context& context, const GatherRows& op) {
  const auto for_found = [&](const auto& copy) {
    context.for_rows(op.out, [&](int64_t row) {
      const int64_t index = *op.indices.row<int32_t>(row) - op.first;
      if (index >= 0 && index < op.table.rows) copy(row, index);
    });
  };
  if (op.out.dtype == DType::i32) {
    return for_found([&op](int64_t row, int64_t index) {
      std::copy_n(op.table.row<int32_t>(index), op.out.cols, op.out.row<int32_t>(row));
    });
  }
  with_element(op.table.dtype, [&]<class T>(T) {
    for_found([&op](int64_t row, int64_t index) {
      convert(op.out.row<float>(row), op.table.row<T>(index), op.out.cols, 1, op.add);
    });
  });
}

void run(const Context& /*context*/, const ScatterRows& op) {
  for (int64_t row = 0; row < op.in.rows; ++row) {
    const int32_t index = *op.indices.row<int32_t>(row);
    if (index == op.skip || index < op.first || index >= op.first + op.table.rows) continue;
    convert(op.table.row<float>(index - op.first), op.in.row<float>(row), op.in.cols, 1, true);
  }
}

}  // namespace onefit::cpu
