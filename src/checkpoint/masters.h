// fp32 master weights: a trained 16-bit weight with the low bits that the optimiser keeps. See `SplitFloat`.
#pragma once

#include <vector>

#include "ops/device.h"
#include "weights/named_tensor.h"

namespace onefit {

struct ModelOptions;
struct SavedTensor;
struct TensorIndex;

struct MasterWeight {
  Device* device = nullptr;
  NamedTensor high;  ///< bf16 or fp16.
  Tensor low;        ///< i16, of the same shape. Absent if another replica owns it.
};

using MasterWeights = std::vector<MasterWeight>;

/// Whether files take and give the masters. With a dtype that the user has named, they hold weights of that dtype.
bool stores_masters(const ModelOptions& source);

/// If the tensor is among them, has it saved as its master, in fp32.
void use_master(SavedTensor& saved, const MasterWeights& masters);

/// After `load_tensors` has rounded them to 16 bits: makes these weights exactly what the files hold.
void load_masters(const TensorIndex& index, const MasterWeights& masters);

}  // namespace onefit
