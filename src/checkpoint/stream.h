// Moving tensors from a device to a file or to another device, a few rows at a time, through buffers of a fixed size.
#pragma once

#include <memory>
#include <vector>

#include "io/safetensors.h"
#include "model/model.h"

namespace onefit {

/// The size of the host's buffer, and the most that a device's staging buffers take.
constexpr int64_t kStreamBytes = 4 * kMiB;

/// A quantised matrix that is in files alone.
struct FileMatrix {
  std::string name;
  Format format;
  int64_t rows = 0, cols = 0;
  std::shared_ptr<const TensorIndex> index;
};

struct SavedTensor {
  NamedTensor source;
  DType dtype;                      ///< In the file.
  const LoraSlice* fold = nullptr;  ///< An adapter to add on the way.
  Device* holder = nullptr;         ///< If another replica has it.
  Tensor low{};                     ///< The low bits of a 16-bit source that is saved as its fp32 master.
  bool per_expert = false;          ///< Stacked experts are written as tensors for each, which have the same bytes.
  const FileMatrix* unloaded = nullptr;  ///< What the source is read from, for as long as it takes to save it.
};

/// A tensor that goes from one file to another. Its file is held open, since a run may remove or replace the folder.
struct FileTensor {
  StoredTensor stored;
  std::shared_ptr<const File> file;
};

/// Opens each of their files once.
std::vector<FileTensor> hold_open(const std::vector<StoredTensor>& tensors);

/// Each in the dtype that it has.
std::vector<SavedTensor> as_they_are(const std::vector<NamedTensor>& tensors);

/// One of the module's `named_weights`, with its adapter if it has one.
SavedTensor merged(const Module& module, const NamedTensor& slice, DType dtype);

SavedTensor dequantized(const FileMatrix& matrix, DType dtype);

/// Returns the number of its bytes.
int64_t write_raw(Device& device, const RawTensor& raw, const File& file, int64_t offset);

void save_tensors(Device& device, const fs::path& path, const std::vector<SavedTensor>& tensors,
                  const std::vector<RawTensor>& raw = {}, const std::vector<FileTensor>& copied = {});

/// From one device to another, converting on the way.
void copy_tensors(Device& to, const std::vector<NamedTensor>& targets, Device& from,
                  const std::vector<NamedTensor>& sources);

/// Saves the model, its adapter and an optimiser's `state` to nowhere, and of each tensor only the first chunk, which
/// is the largest. It changes no weight.
void run_dummy_save(const Model& model, const std::vector<NamedTensor>& state = {});

}  // namespace onefit
