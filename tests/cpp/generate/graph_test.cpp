// A GPU replays a decoding step from its first capture. That is right only if its ops never differ, which shows with no
// GPU.
#include <gtest/gtest.h>

#include "backends/dry/dry.h"
#include "base/json.h"
#include "generate/generator.h"
#include "generate/shared_prefixes.h"
#include "model/families/families.h"
#include "ops/ops.h"

namespace onefit {
namespace {

class GraphChecker final : public Backend {
 public:
  explicit GraphChecker(const Target& target) : dry_(target) {}

  int replays = 0;
  int shared_reads = 0;

  size_t graphs() const { return graphs_.size(); }

  std::byte* reserve(int64_t bytes) override { return dry_.reserve(bytes); }
  bool commit(int64_t /*bytes*/) override { return true; }
  void upload(std::byte* /*to*/, std::span<const std::byte> /*from*/) override {}
  std::future<Bytes> download(const std::byte* from, int64_t bytes) override { return dry_.download(from, bytes); }
  HostMemory host_memory(int64_t bytes) override { return dry_.host_memory(bytes); }

  void run(const Op& op, std::span<std::byte> workspace) override {
    Op captured = op;
    // The kernel finds the end of the page tables in device memory.
    if (auto* paged = std::get_if<PagedAttention>(&captured)) {
      paged->pages.rows = 1;
      shared_reads += paged->shared ? 1 : 0;
    }
    ops_.push_back(concat(format_op(captured), workspace.data()));
  }

  void replay(int64_t key, const std::function<void()>& ops) override {
    ops_.clear();
    ops();
    const auto [graph, is_new] = graphs_.try_emplace(key, ops_);
    replays += is_new ? 0 : 1;
    ASSERT_EQ(graph->second.size(), ops_.size());
    for (size_t i = 0; i < ops_.size(); ++i) ASSERT_EQ(graph->second[i], ops_[i]);
  }

 private:
  DryBackend dry_;
  std::vector<std::string> ops_;
  std::map<int64_t, std::vector<std::string>> graphs_;
};

TEST(CudaGraphs, AKeyAlwaysHasTheSameOpsAndAddresses) {
  const JsonFile fields("config", Json::parse(R"({"model_type": "lfm2", "hidden_size": 128, "num_hidden_layers": 2,
      "full_attn_idxs": [1], "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 256})"));
  const ModelConfig config{describe_family(fields, Task::language, 0), {}, DType::bf16, DType::bf16};
  const Target target = named_target("h100");
  auto backend = std::make_unique<GraphChecker>(target);
  const GraphChecker& checker = *backend;
  Device device(std::move(backend), target, DryBackend::kUnbounded);
  const Model model(device, config);
  const Vocabulary vocabulary{256, 256};

  // As an online trainer's: those of its rollouts, those of longer requests, and the first again.
  const GenerationSettings rollouts{.length = 80, .sequences = 12, .tokens = 64, .pages = 90, .cache_offset = kGiB};
  const GenerationSettings longer{.length = 400, .sequences = 4, .tokens = 256, .pages = 60, .cache_offset = 2 * kGiB};
  for (const GenerationSettings* settings : {&rollouts, &longer, &rollouts}) {
    Generator generator(device, model, *settings, vocabulary);
    std::deque<Request> requests;
    std::deque<Result> results;
    std::deque<Sequence> sequences;
    const std::unique_ptr<Batcher> batcher = generator.make_batcher({vocabulary.size});
    for (int id = 0; id < 14; ++id) {
      Request& request = requests.emplace_back(Request{Tokens(3 + 3 * id, id % 3)});
      request.params.max_tokens = 5 + 2 * id;
      add_sequences(sequences, id, request, results.emplace_back(), vocabulary, settings->length, 0);
      batcher->add(sequences.back());
    }
    while (!batcher->is_idle()) batcher->step([](const Sequence& /*sequence*/) {});
  }
  EXPECT_GT(checker.replays, 50);
}

TEST(CudaGraphs, ADraftModelHasItsOwnForEachOfItsOwnersSettings) {
  const auto config_of = [](int layers, int positions) {
    Json fields = Json::parse(R"({"model_type": "llama", "hidden_size": 128, "intermediate_size": 128,
        "num_attention_heads": 2, "vocab_size": 256})");
    fields["num_hidden_layers"] = layers;
    fields["max_position_embeddings"] = positions;
    return ModelConfig{describe_family(JsonFile("config", fields), Task::language, 0), {}, DType::bf16, DType::bf16};
  };
  const ModelConfig config = config_of(2, 512);
  const ModelConfig draft_config = config_of(1, 64);  // so it has the same length under both settings
  const Target target = named_target("h100");
  auto backend = std::make_unique<GraphChecker>(target);
  const GraphChecker& checker = *backend;
  Device device(std::move(backend), target, DryBackend::kUnbounded);
  const Model model(device, config);
  const Model draft(device, draft_config);
  const Vocabulary vocabulary{256, 256};

  for (const int64_t length : {80, 400}) {
    const GenerationSettings settings{
        .length = length,
        .sequences = 4,
        .tokens = length,
        .pages = 100,
        .cache_offset = kGiB,
        .speculation = {.method = DraftMethod::draft_model, .drafts = 3, .rows = 16, .adaptive = false}};
    Generator generator(device, model, settings, vocabulary, &draft);
    generator.warm_up();
    const size_t captured = checker.graphs();
    const Request request{Tokens(9, 1), {.n = 3, .max_tokens = 30}};
    Result result;
    std::deque<Sequence> sequences;
    add_sequences(sequences, 0, request, result, vocabulary, length, 0);
    const std::unique_ptr<Batcher> batcher = generator.make_batcher({vocabulary.size});
    for (Sequence& sequence : sequences) batcher->add(sequence);
    while (!batcher->is_idle()) batcher->step([](const Sequence& /*sequence*/) {});
    EXPECT_GT(result.completions[0].draft_tokens, 10);
    EXPECT_EQ(checker.graphs(), captured);
  }
}

TEST(CudaGraphs, WarmUpCapturesThoseOfSlidingLayersAndSharedPrompts) {
  const JsonFile fields("config", Json::parse(R"({"model_type": "gemma3_text", "hidden_size": 128, "vocab_size": 256,
      "num_hidden_layers": 3, "sliding_window_pattern": 3, "sliding_window": 40, "intermediate_size": 128,
      "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128})"));
  const ModelConfig config{describe_family(fields, Task::language, 0), {}, DType::bf16, DType::bf16};
  const Target target = named_target("h100");
  auto backend = std::make_unique<GraphChecker>(target);
  GraphChecker& checker = *backend;
  Device device(std::move(backend), target, DryBackend::kUnbounded);
  const Model model(device, config);
  const Vocabulary vocabulary{256, 256};
  // Four further readers of the prompt save enough, and three do not.
  const int64_t prompt = ceil_div(least_shared_pages(config.cache_layout()), 4) * kPageTokens + 1;
  const GenerationSettings settings{
      .length = prompt + 100, .sequences = 12, .tokens = 512, .pages = prompt, .cache_offset = kGiB};
  Generator(device, model, settings, vocabulary).warm_up();
  const size_t captured = checker.graphs();

  Generator generator(device, model, settings, vocabulary);
  for (const int n : {4, 5, 11}) {
    checker.shared_reads = 0;
    const Request request{Tokens(prompt, n), {.n = n, .max_tokens = 10 + 3 * (n - 4)}};
    Result result;
    std::deque<Sequence> sequences;
    add_sequences(sequences, 0, request, result, vocabulary, settings.length, 0);
    const std::unique_ptr<Batcher> batcher = generator.make_batcher({vocabulary.size});
    for (Sequence& sequence : sequences) batcher->add(sequence);
    while (!batcher->is_idle()) batcher->step([](const Sequence& /*sequence*/) {});
    EXPECT_EQ(checker.shared_reads > 0, n > 4);
  }
  EXPECT_EQ(checker.graphs(), captured);
}

TEST(Generator, PaddedAndMixedStepsStayWithinTheDryRun) {
  const JsonFile fields("config", Json::parse(R"({"model_type": "gemma4_text", "hidden_size": 128, "vocab_size": 256,
      "vocab_size_per_layer_input": 256, "num_hidden_layers": 12, "num_kv_shared_layers": 6, "intermediate_size": 128,
      "num_attention_heads": 8, "num_key_value_heads": 2})"));
  ModelConfig config{describe_family(fields, Task::language, 0), {}, DType::bf16, DType::bf16};
  const Target target = named_target("h100");
  const Vocabulary vocabulary{256, 256};
  for (const auto& [most_sequences, most_tokens, batch_invariant] :
       {std::tuple{2, 16, false}, {4, 16, false}, {8, 128, false}, {24, 2048, false}, {5, 16, true}, {40, 64, true}}) {
    SCOPED_TRACE(most_sequences);
    config.batch_invariant = batch_invariant;
    GenerationSettings settings{
        .length = 100, .sequences = most_sequences, .tokens = most_tokens, .cache_offset = kGiB};
    Device dry(std::make_unique<DryBackend>(target), target, DryBackend::kUnbounded);
    Generator(dry, Model(dry, config), settings, vocabulary).run_dummy();
    settings.cache_offset = dry.arena().peak();
    settings.pages = 1000;

    Device device(std::make_unique<GraphChecker>(target), target, DryBackend::kUnbounded);
    const Model model(device, config);
    Generator generator(device, model, settings, vocabulary);
    std::deque<Request> requests;
    std::deque<Result> results;
    std::deque<Sequence> sequences;
    const std::unique_ptr<Batcher> batcher = generator.make_batcher({vocabulary.size});
    for (int id = 0; id <= most_sequences; ++id) {
      const Request& request = requests.emplace_back(Request{Tokens(2 + 7 * (id % 3), id), {.max_tokens = 2 + id}});
      add_sequences(sequences, id, request, results.emplace_back(), vocabulary, settings.length, 0);
      batcher->add(sequences.back());
    }
    EXPECT_NO_THROW(while (!batcher->is_idle()) batcher->step([](const Sequence& /*sequence*/) {}));
    EXPECT_TRUE(std::ranges::all_of(sequences, &Sequence::finished));
  }
}

TEST(Generator, StepsOfEverySizeStayWithinTheDryRun) {
  const Vocabulary vocabulary{256, 256};
  const GenerationSettings settings{.length = 64, .sequences = 160, .tokens = 256, .cache_offset = kGiB};
  for (const char* family : {"llama", "gemma2"}) {
    Json fields = Json::parse(R"({"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 256})");
    fields["model_type"] = family;
    const ModelConfig dense{describe_family(JsonFile("config", fields), Task::language, 0), {}, DType::f16, DType::f16};
    for (const Formats& formats :
         {Formats(), select_quantized(dense, Fp8Format(), {}), select_quantized(dense, Bnb4Format(), {})}) {
      ModelConfig config = dense;
      config.quantized = formats;
      for (const char* card : {"t4", "a100-80gb", "rtx4090", "h100", "rtx5090"}) {
        const Target target = named_target(card);
        for (const bool batch_invariant : {false, true}) {
          config.batch_invariant = batch_invariant;
          Device device(std::make_unique<DryBackend>(target), target, DryBackend::kUnbounded);
          const Model model(device, config);
          Generator generator(device, model, settings, vocabulary);
          generator.run_dummy();
          const int64_t planned = device.arena().peak();
          generator.warm_up();
          EXPECT_EQ(device.arena().peak(), planned) << family << " on " << card << ", invariant: " << batch_invariant;
        }
      }
    }
  }
}

TEST(Batcher, TheNextForwardPassIsQueuedBeforeTheHostReadsATokenOrMakesAMask) {
  const JsonFile fields("config", Json::parse(R"({"model_type": "llama", "hidden_size": 128, "num_hidden_layers": 1,
      "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 256})"));
  const ModelConfig config{describe_family(fields, Task::language, 0), {}, DType::bf16, DType::bf16};
  const Target target = named_target("h100");
  auto backend = std::make_unique<GraphChecker>(target);
  GraphChecker& checker = *backend;
  Device device(std::move(backend), target, DryBackend::kUnbounded);
  const Model model(device, config);
  const Vocabulary vocabulary{256, 256};
  const GenerationSettings settings{.length = 16, .sequences = 1, .tokens = 16, .pages = 4, .cache_offset = kGiB};
  Generator generator(device, model, settings, vocabulary);
  generator.warm_up();
  checker.replays = 0;

  std::vector<int> at_masks, at_tokens;  // the forward passes that had been queued
  TokenFilter filter = [&](std::optional<int32_t> /*last*/) {
    at_masks.push_back(checker.replays);
    return TokenMask{.bits = {1}};
  };
  const Request request{{7}, {.presence_penalty = 1, .max_tokens = 4, .constraint = [&] { return filter; }}};
  Result result;
  std::deque<Sequence> sequences;
  add_sequences(sequences, 0, request, result, vocabulary, settings.length, 0);
  const std::unique_ptr<Batcher> batcher = generator.make_batcher({vocabulary.size});
  batcher->add(sequences.front());
  while (!batcher->is_idle())
    batcher->step([&](const Sequence& /*sequence*/) { at_tokens.push_back(checker.replays); });
  EXPECT_EQ(at_masks, (std::vector{1, 2, 3, 4}));
  EXPECT_EQ(at_tokens, (std::vector{2, 3, 4, 4}));
}

}  // namespace
}  // namespace onefit
