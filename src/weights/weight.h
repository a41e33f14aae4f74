#pragma once

#include <optional>
#include <vector>

#include "weights/formats.h"

namespace onefit {

/// A module's matrix, in whichever format: one dense tensor, or slices of rows, of which some are quantised.
class Weight {
 public:
  struct Slice {
    Tensor tensor;  ///< Only a shape if it is quantised.
    std::optional<Quantized> quantized{};
  };

  Weight() = default;
  explicit Weight(const Tensor& dense) : matrix_(dense) {}

  /// The rows past the slices' are zeros.
  Weight(std::vector<Slice> slices, int64_t rows);

  /// [rows, cols]. Unless it `is_dense`, it is only a shape, with the dtype that it is dequantised to.
  const Tensor& matrix() const { return matrix_; }
  bool is_dense() const { return slices_.empty(); }

  /// The rows of one slice, for a state dict.
  NamedTensor named(std::string name, int64_t first_row, int64_t rows) const;

  void set_constants(Device& device) const;

  /// out = the rows from `first_row` on.
  void dequantize(Device& device, const Tensor& out, int64_t first_row) const;

  /// Those of its first slices that one `Fp8MatMul` can take.
  std::vector<Fp8Matrix> leading_fp8_slices() const;

  /// Makes itself the op's weight.
  void attach(FusedLinear& op) const;

  /// Its rows as the matrices of so many experts. It must have one slice.
  ExpertMatrices as_experts(int64_t experts) const;

 private:
  Tensor matrix_;
  std::vector<Slice> slices_;
};

/// out = the tensor's rows from `first_row` on, in any floating dtype.
void read_rows(Device& device, const Tensor& out, const NamedTensor& named, int64_t first_row);

/// The tensors that stand in a file for a quantised one. `dtype` is what it is dequantised to.
std::vector<RawTensor> to_stored(Device& device, const NamedTensor& named, DType dtype);

}  // namespace onefit
