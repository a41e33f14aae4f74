// Ops that fill, copy, gather and scatter rows.
#include "backends/cuda/device.cuh"

namespace onefit::cuda {
namespace {

__global__ void move_words(uint32_t* to, const uint32_t* from, int64_t count) {
  const int64_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) to[index] = from[index];
}

template <class T>
void fill_random(const Context& context, const FillRandom& op) {
  const Matrix<T> out(op.out);
  for_packs<1>(context, op.out, [=] __device__(int64_t row, int64_t col) {
    out[row][col] =
        static_cast<T>(uniform_element(derive_key(op.key, op.first_row + row), op.first_col + col, op.mean, op.radius));
  });
}

template <class To, class From, int N>
void copy(const Context& context, const Copy& op) {
  const Matrix<To> out(op.out);
  const Matrix<From> in(op.in);
  for_packs<N>(context, op.in, [=, scale = op.scale, add = op.add] __device__(int64_t row, int64_t col) {
    Floats<N> values = load<N>(in[row] + col);
    for (int i = 0; i < N; ++i) values[i] *= scale;
    if (add) {
      const Floats<N> before = load<N>(out[row] + col);
      for (int i = 0; i < N; ++i) values[i] += before[i];
    }
    store(out[row] + col, values);
  });
}

void flag_overflow(const Context& context, const FlagOverflow& op) {
  const Matrix<Fp16> in(op.in);
  for_packs<1>(context, op.in,
               [in, flag = op.flag.row<int32_t>(), mark = op.mark] __device__(int64_t row, int64_t col) {
                 if (!isfinite(static_cast<float>(in[row][col]))) *flag = mark;
               });
}

template <class T, int N>
void gather(const Context& context, const GatherRows& op) {
  const Matrix<T> out(op.out), table(op.table);
  const int32_t* indices = op.indices.row<int32_t>();
  for_packs<N>(context, op.out,
               [=, add = op.add, first = op.first, size = op.table.rows] __device__(int64_t row, int64_t col) {
                 const int64_t index = indices[row] - first;
                 if (index < 0 || index >= size) return;
                 const Pack<T, N> found = load_raw<N>(table[index] + col);
                 if (!add) return store_raw(out[row] + col, found);
                 Floats<N> sum = load<N>(out[row] + col);
                 for (int i = 0; i < N; ++i) sum[i] += static_cast<float>(found[i]);
                 store(out[row] + col, sum);
               });
}

/// Where in the table a row goes, or a negative number.
struct Destination {
  const int32_t* indices;
  int32_t skip;
  int64_t first, size;

  explicit Destination(const ScatterRows& op)
      : indices(op.indices.row<int32_t>()), skip(op.skip), first(op.first), size(op.table.rows) {}

  __device__ int64_t operator()(int64_t row) const {
    return indices[row] == skip || indices[row] >= first + size ? -1 : indices[row] - first;
  }
};

template <class T, int N>
void scatter_repeating(const Context& context, const ScatterRows& op) {
  const Matrix<float> table(op.table);
  const Matrix<T> in(op.in);
  const Destination destination(op);
  for_packs<N>(context, op.in, [=] __device__(int64_t row, int64_t col) {
    const int64_t index = destination(row);
    if (index >= 0) atomic_add(table[index] + col, load<N>(in[row] + col));
  });
}

template <class T, int N>
void scatter_distinct(const Context& context, const ScatterRows& op) {
  const Matrix<T> table(op.table), in(op.in);
  const Destination destination(op);
  for_packs<N>(context, op.in, [=] __device__(int64_t row, int64_t col) {
    const int64_t index = destination(row);
    if (index < 0) return;
    const Floats<N> more = load<N>(in[row] + col);
    Floats<N> sum = load<N>(table[index] + col);
    for (int i = 0; i < N; ++i) sum[i] += more[i];
    store(table[index] + col, sum);
  });
}

}  // namespace

void copy_words(cudaStream_t stream, std::byte* to, const std::byte* from, int64_t count) {
  move_words<<<blocks_for(count, 256), 256, 0, stream>>>(reinterpret_cast<uint32_t*>(to),
                                                         reinterpret_cast<const uint32_t*>(from), count);
  check(cudaGetLastError());
}

void run(const Context& context, const Fill& op) {
  check(cudaMemsetAsync(op.out.data, op.byte, op.out.bytes(), context.stream));
}

void run(const Context& context, const FillRandom& op) {
  with_compute_dtype(op.out.dtype, [&]<class T>() { fill_random<T>(context, op); });
}

void run(const Context& context, const Copy& op) {
  if (!is_float(op.out.dtype)) {
    const int64_t size = size_of(op.out.dtype);
    if (op.out.contiguous() && op.in.contiguous()) {
      return check(cudaMemcpyAsync(op.out.data, op.in.data, op.in.bytes(), cudaMemcpyDefault, context.stream));
    }
    return check(cudaMemcpy2DAsync(op.out.data, op.out.stride * size, op.in.data, op.in.stride * size,
                                   op.in.cols * size, op.in.rows, cudaMemcpyDefault, context.stream));
  }
  with_compute_dtype(op.out.dtype, [&]<class To>() {
    with_compute_dtype(op.in.dtype, [&]<class From>() {
      const auto function = in_packs(op.in.cols, op.out, op.in) ? copy<To, From, 8> : copy<To, From, 1>;
      function(context, op);
    });
  });
}

void run(const Context& context, const FlagOverflow& op) { flag_overflow(context, op); }

void run(const Context& context, const GatherRows& op) {
  expect(op.out.dtype == op.table.dtype, "a table in the activations' dtype");
  if (op.out.dtype == DType::i32) return gather<int32_t, 1>(context, op);
  with_packs(op.out.dtype, in_packs(op.out.cols, op.out, op.table),
             [&]<class T, int N>() { gather<T, N>(context, op); });
}

void run(const Context& context, const ScatterRows& op) {
  with_packs(op.in.dtype, in_packs(op.in.cols, op.in, op.table), [&]<class T, int N>() {
    (op.table.dtype == DType::f32 ? scatter_repeating<T, N> : scatter_distinct<T, N>)(context, op);
  });
}

}  // namespace onefit::cuda
