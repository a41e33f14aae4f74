// One suite for every back end: each op against a plain formula in double precision.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include "ops/device.h"
#include "ops/ops.h"

namespace onefit::test {

/// A matrix on the host.
struct Table {
  int64_t rows = 0, cols = 0;
  std::vector<double> values;

  Table(int64_t rows, int64_t cols) : rows(rows), cols(cols), values(rows * cols) {}
  Table(int64_t rows, int64_t cols, const std::function<double(int64_t, int64_t)>& element);

  double& operator()(int64_t row, int64_t col) { return values[row * cols + col]; }
  double operator()(int64_t row, int64_t col) const { return values[row * cols + col]; }
};

struct Setting {
  bool gpu;
  DType dtype;  ///< The compute dtype.
};

/// The CPU, and the first GPU if there is one.
std::vector<Setting> settings();

/// For `INSTANTIATE_TEST_SUITE_P`.
std::string name_of_setting(const testing::TestParamInfo<Setting>& info);

class OpTest : public testing::TestWithParam<Setting> {
 protected:
  OpTest();

  /// With an empty arena of another size.
  void restart(int64_t arena_bytes);

  Device& device() { return *device_; }
  static DType dtype() { return GetParam().dtype; }
  void run(const Op& op) { device_->run(op); }

  /// Full of NaN, with spare columns as the model's activations have.
  Tensor blank(int64_t rows, int64_t cols, DType type = dtype(), int64_t spare = 8);
  Tensor put(const Table& table, DType type = dtype(), int64_t spare = 8);
  Tensor random(int64_t rows, int64_t cols, double deviation = 1, DType type = dtype(), int64_t spare = 8);
  Table get(const Tensor& tensor);

  template <class Record>
  Tensor records(const std::vector<Record>& values) {
    const Tensor tensor =
        blank(std::ssize(values), kWords<Record>, std::is_same_v<Record, float> ? DType::f32 : DType::i32, 0);
    device_->upload(tensor, values);
    return tensor;
  }

  template <class Record>
  std::vector<Record> read(const Tensor& tensor) {
    return device_->download<Record>(tensor).get();
  }

  /// No element may be off by more than a few roundings of a typical one. `slack` multiplies that.
  testing::AssertionResult matches(const Tensor& actual, const Table& expected, double slack = 1);

  /// A GPU fuses only 16 bits, and the CPU takes few rows of four bits. Checks that `can_fuse` says so, since a test
  /// that passed over all its cases would check nothing.
  bool fuses(const FusedLinear& op);

  std::mt19937& generator() { return generator_; }

 private:
  std::unique_ptr<Device> device_;
  std::mt19937 generator_{7};  // NOLINT(cert-msc51-cpp): tests repeat
};

}  // namespace onefit::test
