#pragma once

#include <memory>
#include <vector>

#include "generate/batcher.h"

namespace onefit {

/// The generation phase. While it lives it holds the arena above the weights, and with it the prefix cache; so ending
/// it before the weights change is what keeps that cache from going stale.
class Generator {
 public:
  /// The settings and the vocabulary must outlive it.
  Generator(Device& device, const Model& model, const GenerationSettings& settings, const Vocabulary& vocabulary);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  /// One at a time, and it must end before the generator.
  std::unique_ptr<Batcher> make_batcher(Distribution reported);

  // These two run made-up sequences that ask for all that a request can. They overwrite the first page.

  /// The smallest and the largest steps of each kind, which between them reach the peak.
  void run_dummy();

  /// Prompts of every order of size, alone and beside decoding rows, and each step that becomes a CUDA graph.
  void warm_up();

 private:
  bool commit(int64_t pages);
  void run_dummy_step(const std::vector<int64_t>& chunks, int64_t cached = 0);
  void run_dummy_decoding(int64_t rows);
  void run_dummy_prompts(int64_t tokens, int64_t decoding = 0);
  void run_dummy_mixed();

  Device& device_;
  const GenerationSettings& settings_;
  const Vocabulary& vocabulary_;
  CacheLayout layout_;
  Arena::Scope scope_;
  Tensor pages_;
  Runner runner_;
  PagePool pool_;
  PrefixCache cache_;
  SlotTable slots_;
};

}  // namespace onefit
