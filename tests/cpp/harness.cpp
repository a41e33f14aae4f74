#include "harness.h"

#include <cmath>
#include <cstdlib>

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "base/half.h"
#include "ops/kernel_selection.h"

namespace onefit::test {
namespace {

constexpr int64_t kArenaBytes = 160 * kMiB;

/// The bytes from a tensor's first element to its last.
Tensor extent_of(const Tensor& t) {
  const int64_t bytes = ((t.rows - 1) * t.stride + t.cols) * size_of(t.dtype);
  return {t.data, DType::u8, 1, bytes, bytes};
}

double decode(const std::byte* from, DType dtype) {
  uint32_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  if (dtype != DType::f16) return same_bits<float>(dtype == DType::bf16 ? bits << 16 : bits);
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const double special = (bits & 1023) == 0 ? INFINITY : NAN;
  const double size =
      exponent == 31 ? special : std::ldexp((bits & 1023) + (exponent > 0 ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 != 0 ? -size : size;
}

uint32_t encode(float value, DType dtype) {
  return dtype == DType::f16 ? round_to_f16(value) : same_bits<uint32_t>(value) >> (dtype == DType::bf16 ? 16 : 0);
}

}  // namespace

Table::Table(int64_t rows, int64_t cols, const std::function<double(int64_t, int64_t)>& element) : Table(rows, cols) {
  for (int64_t i = 0; i < rows * cols; ++i) values[i] = element(i / cols, i % cols);
}

std::vector<Setting> settings() {
  std::vector<Setting> all{{false, DType::f32}};
  if (cuda::device_count() == 0) return all;
  all.push_back({true, DType::f32});
  all.push_back({true, DType::f16});
  if (cuda::probe(0).target.has_bf16()) all.push_back({true, DType::bf16});
  return all;
}

OpTest::OpTest() { restart(kArenaBytes); }

void OpTest::restart(int64_t arena_bytes) {
  device_.reset();
  const Target target = (GetParam().gpu ? cuda::probe(0) : cpu::probe()).target;
  device_ =
      std::make_unique<Device>(GetParam().gpu ? cuda::make_backend(0) : cpu::make_backend(target), target, arena_bytes);
  require(device_->commit(arena_bytes), "The device has too little memory for the tests.");
  run(Fill{device_->arena().range(0, arena_bytes), 0xFF});
}

Tensor OpTest::blank(int64_t rows, int64_t cols, DType type, int64_t spare) {
  const Tensor tensor = device_->arena().take(Purpose::activations, type, rows, cols, spare);
  run(Fill{extent_of(tensor), 0xFF});
  return tensor;
}

Tensor OpTest::put(const Table& table, DType type, int64_t spare) {
  const Tensor tensor = blank(table.rows, table.cols, type, spare);
  Bytes bytes(extent_of(tensor).cols, std::byte{0xFF});
  for (int64_t i = 0; i < tensor.count(); ++i) {
    const uint32_t bits = encode(static_cast<float>(table.values[i]), type);
    std::memcpy(&bytes[(i / table.cols * tensor.stride + i % table.cols) * size_of(type)], &bits, size_of(type));
  }
  device_->upload(extent_of(tensor), bytes);
  return tensor;
}

Tensor OpTest::random(int64_t rows, int64_t cols, double deviation, DType type, int64_t spare) {
  std::normal_distribution normal(0.0, deviation);
  return put({rows, cols, [&](int64_t, int64_t) { return normal(generator_); }}, type, spare);
}

Table OpTest::get(const Tensor& t) {
  const Bytes bytes = read<std::byte>(extent_of(t));
  return {t.rows, t.cols,
          [&](int64_t row, int64_t col) { return decode(&bytes[(row * t.stride + col) * size_of(t.dtype)], t.dtype); }};
}

testing::AssertionResult OpTest::matches(const Tensor& actual, const Table& expected, double slack) {
  if (actual.rows != expected.rows || actual.cols != expected.cols)
    return testing::AssertionFailure() << "shapes differ";
  double squares = 0;
  for (const double value : expected.values) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(expected.values.size()));
  const double unit = slack * (actual.dtype == DType::f32 ? 1e-5 : actual.dtype == DType::f16 ? 0x1p-11 : 0x1p-8);
  const Table found = get(actual);
  for (int64_t i = 0; i < actual.count(); ++i) {
    if (std::abs(found.values[i] - expected.values[i]) <= unit * (typical + std::abs(expected.values[i]))) continue;
    return testing::AssertionFailure() << "at (" << i / actual.cols << ", " << i % actual.cols << ") of " << actual.rows
                                       << " x " << actual.cols << ": " << found.values[i] << " for "
                                       << expected.values[i];
  }
  return testing::AssertionSuccess();
}

bool OpTest::fuses(const FusedLinear& op) {
  const bool gpu = GetParam().gpu;
  if (!gpu && op.quantized.empty()) return true;  // The model prefers the parts there, but the op must still be right.
  const bool expected = gpu ? is_half_precision(dtype()) : op.in.rows <= kFusedRows;
  EXPECT_EQ(can_fuse(device_->target(), op), expected) << op.in.rows << " rows";
  return expected;
}

TEST(Harness, TheNamedDeviceIsAmongThoseTested) {
  const char* named = std::getenv("ONEFIT_TEST_DEVICE");
  const bool wants_gpu = named != nullptr && std::string_view(named).starts_with("cuda");
  EXPECT_TRUE(std::ranges::any_of(settings(), [&](const Setting& each) { return each.gpu == wants_gpu; }));
}

std::string name_of_setting(const testing::TestParamInfo<Setting>& info) {
  return concat(info.param.gpu ? "cuda_" : "cpu_", name_of(info.param.dtype));
}

INSTANTIATE_TEST_SUITE_P(, OpTest, testing::ValuesIn(settings()), name_of_setting);

}  // namespace onefit::test
