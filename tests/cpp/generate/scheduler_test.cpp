// The scheduler, the prefix cache and the step's layout, against a toy model that hashes all that it reads. A page that
// is given away too early, or shared by mistake, changes a hash.
#include <gtest/gtest.h>

#include <random>

#include "backends/dry/dry.h"
#include "base/json.h"
#include "base/random.h"
#include "generate/layout.h"
#include "model/families/families.h"

namespace onefit {
namespace {

constexpr int32_t kEndToken = 40;
constexpr int32_t kStopToken = 0;

/// Sublayers of one size, with these windows, and `state_pages` of recurrent state.
struct ToyModel {
  std::vector<int> windows;
  int64_t state_pages = 0;

  CacheLayout layout() const {
    std::vector<StateSpec> states;
    states.reserve(windows.size() + 1);
    for (const int window : windows) states.emplace_back(PagedKv{{1, 1, 8, window}});
    const int64_t page_floats = CacheLayout(states, DType::f32).page_bytes() / 4;
    states.emplace_back(RecurrentState{.floats = state_pages * page_floats});
    return {states, DType::f32};
  }

  static int32_t token_after(uint64_t hash) { return static_cast<int32_t>(hash % kEndToken); }

  /// The last hash at each position, with no cache.
  std::vector<uint64_t> run_whole(const Tokens& tokens) const {
    std::vector<uint64_t> x(tokens.begin(), tokens.end());
    for (const int window : windows) {
      const std::vector<uint64_t> keys = x;
      for (int at = 0; at < std::ssize(x); ++at) {
        for (int seen = Heads{.window = window}.first_visible(at); seen <= at; ++seen)
          x[at] = derive_key(x[at], keys[seen]);
      }
    }
    for (size_t at = 1; state_pages > 0 && at < x.size(); ++at) x[at] = derive_key(x[at], x[at - 1]);
    return x;
  }
};

/// Runs steps from their arrays alone, in the order in which the mixers run their ops.
class ToyDevice {
 public:
  ToyDevice(const ToyModel& model, const CacheLayout& cache) : model_(model), cache_(cache) {}

  /// The hashes of the sampled rows.
  const std::vector<uint64_t>& run(const StepLayout& step) {
    std::vector<uint64_t> x(step.tokens.begin(), step.tokens.end());
    for (size_t row = 0; row < step.sources.size(); ++row) {
      if (step.sources[row] >= 0) x[row] = ToyModel::token_after(samples_.at(step.sources[row]));
    }
    for (size_t sublayer = 0; sublayer < model_.windows.size(); ++sublayer) attend(step, sublayer, x);
    if (model_.state_pages > 0) recur(step, x);
    samples_.clear();
    for (size_t row = 0; row < step.sampled.size(); ++row) samples_.push_back(x[step.wanted[row]]);
    return samples_;
  }

 private:
  uint64_t& cell(int64_t page, int64_t index) {
    memory_.resize(std::max(memory_.size(), static_cast<size_t>(page + 1)));
    return memory_.at(page).at(index);
  }

  void attend(const StepLayout& step, size_t sublayer, std::vector<uint64_t>& x) {
    const StepLayout::Table& table = step.tables[cache_.table_of(sublayer)];
    const Heads heads{1, 1, 8, model_.windows[sublayer]};
    const int64_t first = cache_.offset_of(sublayer) / heads.page_size() * kPageTokens;
    const int64_t decoding = std::ssize(step.sources);
    const auto store = [&](int64_t row) {
      cell(table.slots[row] / kPageTokens, first + table.slots[row] % kPageTokens) = x[row];
    };
    const auto read = [&](int64_t row, int32_t start) {
      for (int seen = heads.first_visible(step.positions[row]); seen <= step.positions[row]; ++seen)
        x[row] = derive_key(x[row], cell(step.pages.at(start + seen / kPageTokens), first + seen % kPageTokens));
    };
    for (int64_t row = decoding; row < std::ssize(x); ++row) store(row);
    for (int64_t row = decoding - 1; row >= 0; --row) {  // so that none can count on an older row's key
      store(row);
      read(row, table.decode_starts[row]);
      if (step.shared.empty() || heads.window > 0) continue;
      const SharedPrefix& shared = step.shared[row];
      const auto pages = [&](int64_t of) { return step.pages.begin() + table.decode_starts[of]; };
      EXPECT_TRUE(shared.first_row <= row && row < shared.first_row + shared.rows);
      EXPECT_EQ(shared.pages, step.shared[shared.first_row].pages);
      EXPECT_LE(shared.pages * kPageTokens, step.positions[row]);
      EXPECT_TRUE(std::equal(pages(row), pages(row) + shared.pages, pages(shared.first_row)));
    }
    for (size_t chunk = 0; chunk < table.prefill_starts.size(); ++chunk) {
      for (int row = step.query_starts[chunk]; row < step.query_starts[chunk + 1]; ++row)
        read(decoding + row, table.prefill_starts[chunk]);
    }
  }

  void recur(const StepLayout& step, std::vector<uint64_t>& x) {
    const int64_t count = model_.state_pages;
    const auto scan = [&](int64_t begin, int64_t end, const int32_t* reads, const int32_t* writes) {
      for (int64_t page = 1; page < count && step.positions[begin] > 0; ++page)
        EXPECT_EQ(cell(reads[page], 0), cell(reads[0], 0));
      if (step.positions[begin] > 0) x[begin] = derive_key(x[begin], cell(reads[0], 0));
      for (int64_t row = begin + 1; row < end; ++row) x[row] = derive_key(x[row], x[row - 1]);
      for (int64_t page = 0; page < count; ++page) {
        for (int64_t index = 0; index < kCells; ++index) cell(writes[page], index) = x[end - 1];
      }
    };
    const int64_t decoding = std::ssize(step.sources);
    for (int64_t row = 0; row < decoding; ++row)
      scan(row, row + 1, &step.decode_reads[row * count], &step.decode_writes[row * count]);
    for (size_t chunk = 0; chunk + 1 < step.query_starts.size(); ++chunk) {
      scan(decoding + step.query_starts[chunk], decoding + step.query_starts[chunk + 1],
           &step.prefill_reads[chunk * count], &step.prefill_writes[chunk * count]);
    }
  }

  static constexpr int64_t kCells = int64_t{2} * kPageTokens;  // no toy has more than two sublayers in a page

  const ToyModel& model_;
  const CacheLayout& cache_;
  std::vector<std::array<uint64_t, kCells>> memory_;
  std::vector<uint64_t> samples_;
};

/// As a `Batcher`, it queues a step before it reads the last one's tokens.
class ToyEngine {
 public:
  ToyEngine(ToyModel model, const GenerationSettings& settings)
      : model_(std::move(model)),
        settings_(settings),
        layout_(model_.layout()),
        pool_(settings.pages, [](int64_t /*pages*/) { return true; }),
        cache_(pool_, layout_, settings.prefix_caching) {
    pool_.grow_to(layout_.least_pages(settings.length));
  }

  std::deque<Sequence> sequences;
  std::vector<SharedPrefix> shared;  ///< Of the last step.
  int64_t steps = 0, computed_tokens = 0;

  Sequence& add(Tokens prompt, int64_t max_tokens, int n = 1, const Tokens& stop_tokens = {}) {
    Request& request = requests_.emplace_back(
        Request{std::move(prompt), {.n = n, .stop_token_ids = stop_tokens, .max_tokens = max_tokens}});
    add_sequences(sequences, 0, request, results_.emplace_back(), vocabulary_, settings_.length, 0);
    for (auto sequence = sequences.end() - n; sequence != sequences.end(); ++sequence) scheduler_.add(*sequence);
    return sequences.back();
  }

  void cancel(Sequence& sequence) {
    scheduler_.remove(sequence);
    sequence.fail("cancelled");
  }

  void step(int64_t least_shared = 1) {
    const std::vector<uint64_t> hashes = std::exchange(queued_hashes_, {});
    const std::vector<LogitPosition> sampled = std::exchange(queued_, {});
    ++steps;
    if (Step next = scheduler_.next(); next.empty()) {
      EXPECT_EQ(scheduler_.running() + scheduler_.waiting(), 0);
    } else {
      const StepLayout layout(std::move(next), layout_, least_shared);
      EXPECT_LE(std::ssize(layout.tokens), settings_.tokens);
      computed_tokens += std::ssize(layout.tokens);
      shared = layout.shared;
      queued_hashes_ = device_.run(layout);
      queued_ = layout.sampled;
      for (int32_t row = 0; const LogitPosition& position : queued_) position.sequence->await_sample(row++);
    }
    for (size_t row = 0; row < sampled.size(); ++row) {
      Sequence& sequence = *sampled[row].sequence;
      if (sequence.finished()) continue;
      hashes_[&sequence].push_back(hashes[row]);
      sequence.accept(ToyModel::token_after(hashes[row]), {});
    }
  }

  void finish() {
    for (int left = 100000; scheduler_.running() + scheduler_.waiting() > 0 || !queued_.empty(); --left) {
      ASSERT_GT(left, 0);
      step();
    }
  }

  /// Every hash is right, no page is held, and nothing is left of the cache once all its pages are taken.
  void check() {
    for (const Sequence& sequence : sequences) {
      ASSERT_TRUE(sequence.finished());
      const std::vector<uint64_t> expected = model_.run_whole(sequence.tokens());
      const std::vector<uint64_t>& ours = hashes_[&sequence];
      ASSERT_TRUE(std::equal(ours.rbegin(), ours.rend(), expected.rbegin() + 1));
    }
    EXPECT_EQ(pool_.held(), 0);
    PageTable all;
    EXPECT_TRUE(pool_.extend(all, settings_.pages));
    EXPECT_EQ(std::ssize(std::set(all.begin(), all.end())), settings_.pages);
    EXPECT_EQ(cache_.known_blocks(), 0);
  }

  int64_t preemptions() const { return scheduler_.preemptions(); }
  int64_t held_pages() const { return pool_.held(); }

 private:
  /// Only for the slot table, which has no slots.
  static ModelConfig idle_config() {
    const JsonFile fields("config", Json::parse(R"({"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1,
        "intermediate_size": 64, "num_attention_heads": 1, "vocab_size": 64})"));
    return {describe_family(fields, Task::language, 0), {}};
  }

  ToyModel model_;
  GenerationSettings settings_;
  CacheLayout layout_;
  PagePool pool_;
  PrefixCache cache_;
  Vocabulary vocabulary_{64, 64, {kEndToken}};
  ToyDevice device_{model_, layout_};
  ModelConfig idle_config_ = idle_config();
  Device idle_device_{std::make_unique<DryBackend>(named_target("h100")), named_target("h100"), DryBackend::kUnbounded};
  Model idle_model_{idle_device_, idle_config_};
  SlotTable slots_{idle_device_, idle_model_, pool_, {}};
  std::deque<Request> requests_;
  std::deque<Result> results_;
  Scheduler scheduler_{cache_, slots_, settings_};
  std::vector<LogitPosition> queued_;
  std::vector<uint64_t> queued_hashes_;
  std::map<const Sequence*, std::vector<uint64_t>> hashes_;
};

Tokens toy_text(int64_t count, uint64_t seed) {
  Tokens tokens;
  while (std::ssize(tokens) < count) tokens.push_back(ToyModel::token_after(derive_key(seed, tokens.size())));
  return tokens;
}

Tokens operator+(Tokens a, const Tokens& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

const ToyModel kPlain{{0, 0}};
const ToyModel kSliding{{33, 33}};
const ToyModel kMixed{{20, 20, 20, 0, 20}};
const ToyModel kRecurrent{{0}, 3};

TEST(Scheduler, AnyTrafficInAnyPoolGivesWhatAPlainRunGives) {
  constexpr int64_t kLength = 200;
  const std::vector<ToyModel> models{kPlain, kSliding, kMixed, kRecurrent, {{1, 0, 16, 17, 0}}, {{48, 0}, 2}, {{8}, 1}};
  int64_t preemptions = 0, cached = 0;
  for (uint64_t seed = 0; seed < 420; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto below = [&random](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    const ToyModel& model = models[seed % models.size()];
    const int64_t least = model.layout().least_pages(kLength);
    const int64_t sequences = 1 + below(8);
    ToyEngine engine(model, {.length = kLength,
                             .sequences = sequences,
                             .tokens = sequences + below(120),
                             .pages = least + (seed % 3 == 0 ? 0 : below(3 * least)),
                             .prefix_caching = seed % 5 > 0});
    for (int request = 0; request < 25; ++request) {
      Tokens prompt;
      if (request > 0 && below(4) > 0) {
        prompt = engine.sequences[below(std::ssize(engine.sequences))].tokens();
        if (below(2) == 0) prompt.resize(1 + below(std::ssize(prompt)));
      }
      prompt =
          prompt + toy_text(below(3) * below(40), random()) + Tokens(below(2), kEndToken) + toy_text(1 + below(5), 0);
      prompt.resize(std::min(std::ssize(prompt), kLength - 1));
      engine.add(prompt, 1 + below(70), 1 + static_cast<int>(below(3)), Tokens(below(2), kStopToken));
      for (int64_t step = below(4) * below(20); step > 0; --step) engine.step();
      Sequence& any = engine.sequences[below(std::ssize(engine.sequences))];
      if (below(4) == 0 && !any.finished()) engine.cancel(any);
    }
    engine.finish();
    engine.check();
    if (HasFailure()) return;
    preemptions += engine.preemptions();
    for (const Sequence& sequence : engine.sequences) cached += sequence.result().cached_tokens > 0 ? 1 : 0;
  }
  EXPECT_GT(preemptions, 1000);
  EXPECT_GT(cached, 1000);
}

TEST(Scheduler, AFurtherTurnIsComputedFromTheLastReplyOnEvenInTheLeastPool) {
  for (const ToyModel& model : {kPlain, kSliding, kMixed, kRecurrent}) {
    ToyEngine engine(model,
                     {.length = 4400, .sequences = 4, .tokens = 256, .pages = model.layout().least_pages(4400, 256)});
    const Tokens generation_prompt = toy_text(20, 1);
    Tokens chat = toy_text(3995, 2) + Tokens{kEndToken};
    const auto ask = [&](const Tokens& prompt) -> const Sequence& {
      const Sequence& sequence = engine.add(prompt, 60);
      engine.finish();
      return sequence;
    };
    ask(chat + generation_prompt);
    for (int turn = 0; turn < 3; ++turn) {  // The template drops the generation prompt and the reasoning.
      const int64_t answered = std::ssize(chat);
      chat = chat + toy_text(30 + turn, 3) + Tokens{kEndToken};
      EXPECT_GT(ask(chat + generation_prompt).result().cached_tokens, answered - kPageTokens);
    }
    const Tokens called = engine.sequences.back().tokens();  // After a tool's answer it keeps all.
    EXPECT_GE(ask(called + toy_text(9, 4)).result().cached_tokens, std::ssize(called) - kPageTokens);
    engine.check();
  }
}

TEST(Scheduler, CompletionsPrefillOnceAndSnapshotsCostOneStep) {
  for (const ToyModel& model : {kPlain, kSliding, kMixed, kRecurrent}) {
    ToyEngine engine(model, {.length = 400, .sequences = 16, .tokens = 1024, .pages = 1000});
    for (int prompt = 0; prompt < 2; ++prompt) engine.add(toy_text(300, prompt), 10, 8);
    engine.finish();
    EXPECT_EQ(engine.computed_tokens, 2 * 288 + 16 * (12 + 9));
    EXPECT_EQ(engine.steps, 10 + 1 + (model.state_pages > 0 ? 1 : 0));  // and one that only reads
    engine.check();
  }
}

TEST(Scheduler, SlidingLayersHoldOnlyTheirWindow) {
  ToyEngine engine(kSliding, {.length = 1000, .sequences = 1, .tokens = 512, .pages = 1000});
  engine.add(toy_text(500, 0), 400);
  engine.step();
  for (int step = 0; step < 390; ++step) {
    engine.step();
    ASSERT_EQ(engine.held_pages(), 3);
  }
}

TEST(SharedPrefixes, RowsTakeThePrefixThatSavesMostIfThatIsEnough) {
  const auto runs_of = [](int64_t system, int64_t question, int64_t least) {
    ToyEngine engine(kMixed, {.length = 400, .sequences = 8, .tokens = 4096, .pages = 1000});
    for (int row = 0; row < 6; ++row)
      engine.add(toy_text(system * kPageTokens, 9) + toy_text(question * kPageTokens + 3, row % 2), 5);
    engine.add(toy_text(50, 5), 5);
    engine.step(least);
    engine.step(least);
    std::multiset<std::pair<int, int>> runs;  // rows and pages
    for (size_t row = 0; row < engine.shared.size(); row += engine.shared[row].rows)
      runs.emplace(engine.shared[row].rows, engine.shared[row].pages);
    engine.finish();
    engine.check();
    return runs;
  };
  using Runs = std::multiset<std::pair<int, int>>;
  EXPECT_EQ(runs_of(2, 8, 40), (Runs{{1, 0}, {3, 10}, {3, 10}}));
  EXPECT_EQ(runs_of(2, 8, 41), Runs{});
  EXPECT_EQ(runs_of(10, 1, 1), (Runs{{1, 0}, {6, 10}}));
}

}  // namespace
}  // namespace onefit
