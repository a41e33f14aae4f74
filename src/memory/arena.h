#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/tensor.h"
#include "onefit/plan.h"

namespace onefit {

enum class Purpose : uint8_t {
  weights,
  adapter,
  gradients,
  optimizer,
  reference,
  reward_models,
  teacher,
  draft_model,
  activations,
  logits,
  workspace,
  staging,
  kv_cache
};

/// One address range that holds all that the engine allocates on a device.
///
///   | weights, optimiser | the phase's stack -> ... | tail: KV pages -> |
///
/// It is a stack, never a free list, so the same calls give the same addresses and the same peak. The tail starts at a
/// fixed offset above the stack's planned height and can grow without moving anything.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;
  using Usage = std::array<int64_t, static_cast<size_t>(Purpose::kv_cache) + 1>;

  /// Releases, when it ends, all that was taken since it began.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), top_(arena.top_), usage_(arena.usage_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Arena& arena_;
    int64_t top_;
    Usage usage_;
  };

  Arena(std::byte* base, int64_t capacity) : base_(base), capacity_(capacity), limit_(capacity) {}

  /// One with no memory behind it, to learn what some code would take.
  static Arena imagined() { return {reinterpret_cast<std::byte*>(kAlignment), int64_t{1} << 60}; }

  /// Holds the stack and the tail to a plan's size. The addresses must reach that far, and no tail may be open.
  void set_capacity(int64_t bytes) { capacity_ = limit_ = bytes; }

  /// A matrix of undefined content, with `spare` unused columns after each row.
  Tensor take(Purpose purpose, DType dtype, int64_t rows, int64_t cols, int64_t spare = 0);

  /// Moves bytes between accounts, for an allocation that serves two purposes.
  void reassign(Purpose from, Purpose to, int64_t bytes);

  /// Starts the tail at `offset`, where the stack must then end, and returns its address.
  std::byte* open_tail(int64_t offset);
  void resize_tail(int64_t bytes);
  void close_tail();

  /// The bytes from `begin` to `end` as one row.
  Tensor range(int64_t begin, int64_t end) const { return {base_ + begin, DType::u8, 1, end - begin, end - begin}; }

  int64_t top() const { return top_; }
  int64_t usage(Purpose purpose) const { return usage_[static_cast<size_t>(purpose)]; }
  int64_t peak() const { return peak_; }
  Sizes peak_parts() const;
  void reset_peak();

 private:
  int64_t& account(Purpose purpose) { return usage_[static_cast<size_t>(purpose)]; }
  void note_peak();

  std::byte* base_;
  int64_t capacity_;
  int64_t limit_;  // of the stack
  int64_t top_ = 0;
  int64_t tail_ = 0;
  int64_t peak_ = 0;
  Usage usage_{};  // of the stack
  Usage peak_usage_{};
};

}  // namespace onefit
