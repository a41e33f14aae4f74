#include "engine/job.h"

#include <algorithm>
#include <utility>

#include "checkpoint/bitsandbytes.h"
#include "checkpoint/folders.h"
#include "engine/ranks.h"
#include "generate/generator.h"
#include "model/shards.h"
#include "onefit/engine.h"

namespace onefit {
namespace {

/// With no `max_model_len`, memory may shorten sequences to this and no further.
constexpr int64_t kLeastUsefulLength = 256;

/// A full batch gets KV pages for sequences of this length; longer ones run fewer at a time.
constexpr int64_t kTypicalLength = 4096;

Blueprint read_blueprint(const ModelOptions& model, int64_t max_model_len = 0) {
  Blueprint blueprint{read_model_spec(model.folder, Task::language, max_model_len), {}};
  for (const int32_t token : model.end_tokens) {
    if (token >= 0 && token < blueprint.spec.vocabulary) add_end_token(blueprint.spec, token);
  }
  require(!model.lora || model.adapter.empty(), "Give either a new adapter or a saved one, not both.");
  if (model.lora) blueprint.adapter = select_modules(blueprint.spec, *model.lora);
  if (!model.adapter.empty()) blueprint.adapter = select_modules(blueprint.spec, read_adapter_config(model.adapter));
  return blueprint;
}

Vocabulary make_vocabulary(const ModelSpec& spec, const ModelOptions& model) {
  require(model.tokenizer_size >= 0, "tokenizer_size cannot be negative.");
  const int64_t sampled = model.tokenizer_size > 0 ? std::min(model.tokenizer_size, spec.vocabulary) : spec.vocabulary;
  Tokens ends = spec.end_tokens;
  std::erase_if(ends, [sampled](int32_t token) { return token < 0 || token >= sampled; });
  return {spec.vocabulary, sampled, ends, {}};
}

void check_limits(const EngineOptions& options, const ModelSpec& spec) {
  if (const auto& length = options.max_model_len) {
    require(*length >= 2 && *length <= spec.max_positions, "max_model_len must be from 2 to ", spec.max_positions,
            ", the model's max_position_embeddings, not ", *length, ".");
  }
  constexpr int64_t kMostRows = 1 << 17;  // keeps every index of a step within 32 bits
  for (const auto& [name, limit] :
       {std::pair{"max_num_seqs", options.max_num_seqs}, {"max_num_batched_tokens", options.max_num_batched_tokens}}) {
    if (limit)
      require(*limit >= 1 && *limit <= kMostRows, name, " must be from 1 to ", kMostRows, ", not ", *limit, ".");
  }
  require(options.max_logprobs >= 0, "max_logprobs must be at least 0, not ", options.max_logprobs, ".");
  require(options.wait_for_memory >= 0, "wait_for_memory must be at least 0, not ", options.wait_for_memory, ".");
}

AdapterSlots choose_slots(const EngineOptions& options, const Blueprint& blueprint) {
  constexpr int64_t kMostRanks = 4096;
  if (!options.enable_lora) return {};
  require(!blueprint.adapter && !blueprint.trainable,
          "enable_lora is for an LLM on a base model. Give the adapter to each request as a LoRARequest.");
  const AdapterSlots slots{options.max_loras, round_up(options.max_lora_rank, 8)};
  require(slots.count >= 1 && slots.rank >= 1 && slots.count * slots.rank <= kMostRanks,
          "max_loras and max_lora_rank must be at least 1, and their product at most ", kMostRanks, ".");
  return slots;
}

/// For each slot's own embedding and head, the usual `modules_to_save`.
int64_t whole_module_bytes(const Blueprint& blueprint) {
  const ModuleSpec& head = blueprint.spec.table.back();
  return blueprint.slots.count * 2 * held_rows(head) * head.cols * size_of(blueprint.arithmetic);
}

/// Requires something that a trainer cannot change when it takes over weights.
void keep(bool kept, const auto&... what) {
  require(kept, "This trainer takes over the weights of an earlier one, so ", what...,
          ". To change that, save the model and open the saved folder.");
}

bool is_same_adapter(const std::optional<AdapterSpec>& a, const std::optional<AdapterSpec>& b) {
  if (!a || !b) return !a && !b;
  return a->modules == b->modules && a->whole == b->whole && a->options.lora_dropout == b->options.lora_dropout;
}

void check_packed_shards(const Blueprint& blueprint) {
  for (const ModuleSpec& module : blueprint.spec.table) {
    for (const Slice& slice : module.slices) {
      const auto found = blueprint.packed.find(slice.name);
      if (found == blueprint.packed.end()) continue;
      require(module.role != Role::head, "With tensor_parallel_size the head cannot have four bits. Add ", slice.name,
              " to llm_int8_skip_modules.");
      require(module.cols % found->second.block == 0, "tensor_parallel_size=", blueprint.spec.shards,
              " would cut through the four-bit blocks of ", slice.name, ": a shard's ", module.cols,
              " columns must be a multiple of ", found->second.block, ".");
    }
  }
}

/// Files that have four bits are read as they are.
void choose_packing(Blueprint& blueprint, const ModelOptions& source, const std::optional<TensorIndex>& weights) {
  blueprint.packed = weights ? stored_packings(blueprint.spec, *weights) : std::map<std::string, Packing>();
  const std::optional<QuantizationOptions> declared = declared_quantization(blueprint.spec);
  if (const auto& wanted = declared && !weights ? declared : source.quantization; wanted && blueprint.packed.empty()) {
    blueprint.packed = select_packed(blueprint, *wanted);
  }
  for (const auto& [name, packing] : blueprint.packed) {
    require(blueprint.adapter || !blueprint.trainable,
            "Weights with four bits cannot be trained themselves. Give a peft_config, or use a 16-bit model.");
    require(!blueprint.adapter || !blueprint.adapter->whole.contains(name), "modules_to_save names ", name,
            ", which the files hold in four bits.");
  }
  if (blueprint.spec.shards > 1) check_packed_shards(blueprint);
}

void choose_dtypes(Blueprint& blueprint, const ModelOptions& source, const Placement& placement) {
  const std::optional<TensorIndex> weights = find_weights(source);
  choose_packing(blueprint, source, weights);
  const Target& target = placement.target();
  require_one_of("dtype", source.dtype, {"auto", "bfloat16", "float32"});
  if (target.is_gpu()) {
    require(source.dtype != "bfloat16" || target.has_bf16(), placement.name(), " (", target.name,
            ") has no bfloat16. Use dtype=\"auto\", which is float32 there.");
    blueprint.storage = blueprint.arithmetic =
        source.dtype != "float32" && target.has_bf16() ? DType::bf16 : DType::f32;
    return;
  }
  blueprint.arithmetic = DType::f32;
  if (source.dtype != "auto") {
    blueprint.storage = source.dtype == "float32" ? DType::f32 : DType::bf16;
    return;
  }
  blueprint.storage = weights ? stored_dtype(blueprint.spec, *weights) : blueprint.spec.declared_dtype;
  // The optimiser keeps exact masters for bf16 only.
  const bool trains_matrices = blueprint.trainable && (!blueprint.adapter || !blueprint.adapter->whole.empty());
  if (blueprint.storage == DType::f16 && trains_matrices) blueprint.storage = DType::f32;
}

}  // namespace

void choose_dtypes(Job& job) {
  choose_dtypes(job.blueprint, job.source, job.placement);
  for (Classifier& classifier : job.classifiers) choose_dtypes(classifier.blueprint, classifier.source, job.placement);
}

void open_reward_models(Job& job) {
  for (const ModelOptions& source : job.demand.reward_models) {
    require(!source.lora && source.adapter.empty(), "The reward model ", source.folder.string(),
            " cannot have an adapter. Merge it first.");
    Classifier& classifier =
        job.classifiers.emplace_back(Classifier{source, {read_model_spec(source.folder, Task::reward)}});
    choose_dtypes(classifier.blueprint, source, job.placement);
  }
}

std::optional<Job> split_off_generation(Job& job, const Placement* earlier, int64_t inherited) {
  if (job.options.generation_device.empty() || !job.demand.training) return {};
  EngineOptions options = job.options;
  options.device = std::exchange(options.generation_device, "");
  const std::vector<std::string> names = name_ranks(list_ranks({.device = options.device, .target = options.target}));
  if (names == job.placement.names()) return {};
  require(
      job.placement.shards() == 1,
      "generation_device does not go with tensor_parallel_size. Leave it out: the shards generate where they train.");
  options.start_workers = nullptr;
  const bool is_same = earlier != nullptr && earlier->names() == names;
  Job sampler{job.source, options, Placement(options, is_same ? inherited : 0), job.blueprint, job.vocabulary, {}, {}};
  sampler.blueprint.replicas = sampler.placement.replicas();
  choose_dtypes(sampler);
  sampler.blueprint.parking = Parking::nothing;
  sampler.blueprint.trainable = false;
  sampler.demand.generation = job.demand.generation;
  sampler.demand.length_floor = job.demand.length_floor;
  sampler.weight_seed = job.weight_seed;
  job.generates = false;
  return sampler;
}

Job open_job(const ModelOptions& model, const EngineOptions& options, bool trainable, const Placement* earlier) {
  Job job{model, options, Placement(options, 0, earlier), read_blueprint(model, options.max_model_len.value_or(0)), {},
          {},    {}};
  const ModelSpec& spec = job.blueprint.spec;
  check_limits(options, spec);
  cut_into_shards(job.blueprint.spec, job.placement.shards());
  job.blueprint.replicas = job.placement.replicas();
  if (job.source.name.empty()) job.source.name = model.folder.string();
  job.blueprint.trainable = trainable;
  job.blueprint.slots = choose_slots(options, job.blueprint);
  job.grows = !trainable;
  job.weight_seed = options.seed;
  choose_dtypes(job);
  job.vocabulary = make_vocabulary(spec, model);
  job.demand.generation = {
      .least_length = options.max_model_len.value_or(std::min(kLeastUsefulLength, spec.max_positions)),
      .most_length = options.max_model_len.value_or(spec.max_positions),
      .typical_length = kTypicalLength,
      .spare_pages = ceil_div(whole_module_bytes(job.blueprint), page_bytes(job.blueprint))};
  if (trainable) job.notes = spec.notes;
  return job;
}

Job open_next_job(const Job& earlier, int64_t inherited, ModelOptions model, EngineOptions options) {
  const Blueprint& held = earlier.blueprint;
  require(held.trainable, "Only the engine of a trainer can be taken over; this one has no room for gradients.");
  if (options.device.empty()) {
    options.device = earlier.placement.names().size() > 1 ? earlier.options.device : earlier.placement.name();
    if (options.tensor_parallel_size == 1) options.tensor_parallel_size = earlier.placement.shards();
  }
  if (model.dtype == "auto") model.dtype = earlier.source.dtype;
  Job job = open_job(model, options, true, &earlier.placement);
  keep(job.placement.names() == earlier.placement.names() && options.target == earlier.options.target,
       "its device must be ", join(earlier.placement.names(), ","), ", with no other target");
  keep(job.placement.shards() == earlier.placement.shards(), "its tensor_parallel_size must be ",
       earlier.placement.shards());
  keep(job.blueprint.storage == held.storage, "its dtype must be ", name_of(held.storage));
  keep(model.folder == earlier.source.folder, "its model must be ", earlier.source.name);
  keep(is_same_adapter(job.blueprint.adapter, held.adapter), "it cannot add, drop or change an adapter");
  keep(job.blueprint.packed == held.packed, "its quantization_config must be the same");
  keep(job.blueprint.spec.max_positions == held.spec.max_positions,
       "its max_model_len cannot change LongRoPE's factors");
  job.inherits = true;
  job.placement = Placement(options, inherited, &earlier.placement);
  job.blueprint = held;
  job.weight_seed = earlier.weight_seed;
  job.source.dummy = earlier.source.dummy;
  job.vocabulary.bytes = earlier.vocabulary.bytes;
  return job;
}

void choose_moments(Job& job, bool compact) {
  keep(!job.inherits || job.blueprint.compact_moments == compact, "its optim must have the same number of bits");
  require(!compact || job.placement.shards() == 1,
          "An 8-bit optim does not go with tensor_parallel_size, since its checkpoints would depend on the shards.");
  job.blueprint.compact_moments = compact;
}

void share_demand(Job& job) {
  const int replicas = job.placement.replicas();
  GenerationDemand& generation = job.demand.generation;
  if (replicas == 1) return;
  if (generation.sequences)
    generation.sequences = round_up(ceil_div(*generation.sequences, replicas), generation.group);
  if (!job.demand.training) return;
  TrainingDemand& training = *job.demand.training;
  // Each replica has whole groups, and the longest rows may fall to one.
  training.step_tokens = std::max(ceil_div(training.step_tokens, replicas), training.groups.most_rows);
  training.step_sequences = std::max(ceil_div(training.step_sequences, replicas), training.groups.size + 1);
  std::erase_if(training.typical_step, [&, first = training.typical_step.data()](const int64_t& row) {
    return (&row - first) / training.groups.size % replicas != 0;
  });
}

ParameterCount count_parameters(const ModelOptions& model) {
  const Blueprint blueprint = read_blueprint(model);
  const ModelSpec& spec = blueprint.spec;
  const std::optional<AdapterSpec>& adapter = blueprint.adapter;
  int64_t base = 0;
  int64_t adapted = 0;
  for (const ModuleSpec& module : spec.table) {
    const int64_t biases = !module.bias ? 0 : module.kind == Kind::norm ? module.cols : module.rows();
    const int64_t count = module.rows() * module.cols + biases;
    if (!spec.tied || module.role != Role::head) base += count;
    if (adapter && blueprint.changes(module)) adapted += count;
    for (const Slice& slice : module.slices) {
      if (adapter && adapter->modules.contains(slice.name))
        adapted += adapter->modules.at(slice.name).rank * (slice.rows + module.cols);
    }
  }
  return {.total = base + adapted, .trained = adapter ? adapted : base};
}

}  // namespace onefit
