// Filling tensors a chunk of rows at a time, with conversion or quantisation on the device.
#pragma once

#include "io/read_ahead.h"
#include "weights/stored_rows.h"

namespace onefit {

/// Throws, naming the tensor, unless the files hold it with its shape.
void check_stored(const TensorIndex& index, const NamedTensor& named);

/// Holds the arena's staging buffers, which serve any of the tensors, one after the other. Those must outlive it.
class Loader {
 public:
  Loader(Device& device, const std::vector<NamedTensor>& tensors);

  /// Appends the chunks that read a shard's part of a checked tensor. Both it and the loader must outlive them.
  void add_chunks(const TensorIndex& index, const NamedTensor& named, int shard, std::vector<Chunk>& chunks) const;

  /// Fills it with uniform numbers within `mean` ± `radius`, which do not depend on the sharding.
  void fill_random(const NamedTensor& named, int shard, uint64_t key, float mean, float radius) const;

  /// Waits for the chunks that have run, and throws if a value was too large for an fp16 tensor.
  void require_no_overflow() const;

 private:
  /// Where the chunk's dense rows go. Once they are there, `finish` quantises them if the tensor is quantised.
  Tensor rows_of(const Destination& to, const ShardBlock& chunk) const;
  void finish(const Destination& to, const ShardBlock& chunk) const;

  /// out = a file's bytes, which are for a part of `named`.
  void convert(const NamedTensor& named, const Tensor& out, std::byte* bytes, DType dtype) const;
  void add_lora_b_chunks(const Destination& to, const StoredRows& stored, std::vector<Chunk>& chunks) const;

  Device& device_;
  const std::vector<NamedTensor>& tensors_;
  Arena::Scope scope_;
  Tensor rows_;        // a chunk before it is quantised
  Tensor scratch_;     // the formats' own
  Tensor overflowed_;  // i32 [1, 1], with fp16 tensors: one more than the index of one that overflowed
};

}  // namespace onefit
