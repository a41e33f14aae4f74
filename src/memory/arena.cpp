#include "memory/arena.h"

#include "base/numeric.h"

namespace onefit {

Arena::Scope::~Scope() {
  arena_.top_ = top_;
  arena_.usage_ = usage_;
}

Tensor Arena::take(Purpose purpose, DType dtype, int64_t rows, int64_t cols, int64_t spare) {
  const int64_t bytes = round_up(rows * (cols + spare) * size_of(dtype), kAlignment);
  expect(bytes >= 0 && top_ + bytes <= limit_, "an allocation within the plan");
  const Tensor tensor{base_ + top_, dtype, rows, cols, cols + spare};
  top_ += bytes;
  account(purpose) += bytes;
  note_peak();
  return tensor;
}

void Arena::reassign(Purpose from, Purpose to, int64_t bytes) {
  account(from) -= bytes;
  account(to) += bytes;
  note_peak();
}

std::byte* Arena::open_tail(int64_t offset) {
  expect(top_ <= offset && offset <= capacity_, "a tail above the stack");
  limit_ = offset;
  return base_ + offset;
}

void Arena::resize_tail(int64_t bytes) {
  expect(limit_ + bytes <= capacity_, "a tail within the plan");
  tail_ = bytes;
  note_peak();
}

void Arena::close_tail() {
  tail_ = 0;
  limit_ = capacity_;
}

void Arena::note_peak() {
  if (top_ + tail_ < peak_) return;
  peak_ = top_ + tail_;
  peak_usage_ = usage_;
  peak_usage_[static_cast<size_t>(Purpose::kv_cache)] += tail_;
}

void Arena::reset_peak() {
  peak_ = 0;
  note_peak();
}

Sizes Arena::peak_parts() const {
  constexpr std::array kNames{"weights",       "adapter", "gradients",   "optimizer",   "reference",
                              "reward_models", "teacher", "draft_model", "activations", "logits",
                              "workspace",     "staging", "kv_cache"};
  static_assert(kNames.size() == std::tuple_size_v<Usage>);
  Sizes parts;
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (peak_usage_[i] > 0) parts[kNames[i]] = peak_usage_[i];
  }
  return parts;
}

}  // namespace onefit
