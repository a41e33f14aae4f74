#pragma once

#include <memory>
#include <vector>

#include "generate/batcher.h"

namespace onefit {

/// The generation phase. While it lives it holds the arena above the weights, and with it the prefix cache; so ending
/// it before the weights change is what keeps that cache from going stale.
class Generator {
 public:
  /// The settings and the vocabulary must outlive it. `draft` is the draft model or the MTP head, if the settings ask
  /// for one. A draft model's own generator takes its pages from the pool of its `owner`.
  Generator(Device& device, const Model& model, const GenerationSettings& settings, const Vocabulary& vocabulary,
            const Model* draft = nullptr, Generator* owner = nullptr);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  /// One at a time, and it must end before the generator.
  std::unique_ptr<Batcher> make_batcher(Distribution reported);

  const GenerationSettings& settings() const { return settings_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }
  const CacheLayout& layout() const { return layout_; }
  bool has_room_for(int64_t pages) { return pool_.has_room_for(pages); }

  // These run made-up sequences that ask for all that a request can. They overwrite the first page.

  /// The smallest, the largest fused and the largest steps of each kind, which between them reach the peak.
  void run_dummy();

  /// Prompts of every order of size, alone and beside decoding rows, and each step that becomes a CUDA graph.
  void warm_up();

  /// A step that decodes so many rows, as many of them drafts as can be. Returns its rows with their padding.
  int64_t run_dummy_check(int64_t rows);

  /// Makes the most drafts for each of so many sequences. A step must have run before.
  void run_dummy_drafts(int64_t sequences);

  /// Has the draft model read a prompt of a usual size. Returns its tokens: none if there is no such model.
  int64_t run_dummy_draft_prompt();

  /// A step with chunks of these sizes, whose requests ask for nothing but tokens.
  void run_plain_step(const std::vector<int64_t>& chunks);

 private:
  struct DummyStep;

  bool commit(int64_t pages);
  std::unique_ptr<Drafter> make_drafter(const Model& model, const Model* draft);
  DummyStep make_dummy_step(const std::vector<int64_t>& chunks, int64_t cached, int64_t drafts,
                            bool is_plain = false) const;
  void run_dummy_step(const std::vector<int64_t>& chunks, int64_t cached = 0, int64_t drafts = 0);
  void run_dummy_decoding(int64_t rows, bool has_drafts = false);
  void run_dummy_prompts(int64_t tokens, int64_t decoding = 0);
  void run_dummy_mixed();

  Device& device_;
  const GenerationSettings& settings_;
  const Vocabulary& vocabulary_;
  CacheLayout layout_;
  Arena::Scope scope_;
  Tensor pages_;
  Runner runner_;
  PagePool own_pool_;  // empty if it has an owner
  PagePool& pool_;
  PrefixCache cache_;
  SlotTable slots_;
  GenerationSettings draft_settings_;
  Vocabulary draft_vocabulary_;
  std::unique_ptr<Generator> draft_generator_;
  std::unique_ptr<Drafter> drafter_;
};

}  // namespace onefit
