#include "planner/job.h"

#include <algorithm>
#include <utility>

#include "backends/dry/dry.h"
#include "checkpoint/folders.h"
#include "checkpoint/inventory.h"
#include "model/state_dict.h"
#include "model/vision/tower.h"
#include "onefit/engine.h"
#include "planner/ranks.h"

namespace onefit {
namespace {

/// With no `max_model_len`, memory may shorten sequences to this and no further.
constexpr int64_t kLeastUsefulLength = 256;

/// A full batch gets KV pages for sequences of this length; longer ones run fewer at a time.
constexpr int64_t kTypicalLength = 4096;

ModelConfig read_model_config(const ModelOptions& model, int64_t max_model_len = 0, Task task = Task::language) {
  ModelConfig model_config{read_checked_spec(model, task, max_model_len), {}};
  add_end_tokens(model_config.spec, model);
  require(!model.lora || model.adapter.empty(), "Give either a new adapter or a saved one, not both.");
  if (model.lora) {
    check_targets(model_config.spec, *model.lora);
    model_config.adapter = select_modules(model_config.spec, *model.lora);
  }
  if (!model.adapter.empty())
    model_config.adapter = read_adapter(model_config.spec, model.adapter, model.adapter_tensors);
  return model_config;
}

Vocabulary make_vocabulary(const ModelSpec& spec, const ModelOptions& model) {
  require(model.tokenizer_size >= 0, "tokenizer_size cannot be negative.");
  const int64_t sampled = model.tokenizer_size > 0 ? std::min(model.tokenizer_size, spec.vocabulary) : spec.vocabulary;
  Tokens ends = spec.end_tokens;
  std::erase_if(ends, [sampled](int32_t token) { return token < 0 || token >= sampled; });
  Vocabulary vocabulary{spec.vocabulary, sampled, ends, {}};
  if (spec.vision) vocabulary.images = spec.vision->format;
  return vocabulary;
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

AdapterSlots choose_slots(const EngineOptions& options, const ModelConfig& model_config) {
  constexpr int64_t kMostRanks = 4096;
  if (!options.enable_lora) return {};
  require(!model_config.adapter && !model_config.trainable,
          "enable_lora is for an LLM on a base model. Give the adapter to each request as a LoRARequest.");
  const AdapterSlots slots{options.max_loras, round_up(options.max_lora_rank, 8)};
  require(slots.count >= 1 && slots.rank >= 1 && slots.count * slots.rank <= kMostRanks,
          "max_loras and max_lora_rank must be at least 1, and their product at most ", kMostRanks, ".");
  return slots;
}

/// For each slot's own embedding and head, the usual `modules_to_save`.
int64_t whole_module_bytes(const ModelConfig& model_config) {
  const ModuleSpec& head = model_config.spec.head();
  return model_config.slots.count * 2 * head.padded_rows() * head.cols * size_of(model_config.compute_dtype);
}

}  // namespace

void add_end_tokens(ModelSpec& spec, const ModelOptions& model) {
  for (const int32_t token : model.end_tokens) {
    if (token >= 0 && token < spec.vocabulary) add_end_token(spec, token);
  }
}

void open_frozen_models(Job& job) {
  const auto open = [&job](ModelOptions source, Task task) {
    require(!source.lora, source.folder.string(), " is not trained here, so it cannot have a new adapter.");
    source.scalar_head = task == Task::reward && !source.adapter.empty();  // The adapter then brings the head.
    FrozenSource frozen{source, read_model_config(source, 0, task)};
    choose_dtypes(frozen.model_config, source, job.placement);
    return frozen;
  };
  for (const ModelOptions& source : job.workload.reward_models) job.classifiers.push_back(open(source, Task::reward));
  if (!job.workload.teacher) return;
  job.teacher = open(*job.workload.teacher, Task::language);
  check_sharding(job);
  const ModelSpec& spec = job.teacher->model_config.spec;
  require(spec.vocabulary >= job.vocabulary.sampled, "The teacher has ", spec.vocabulary, " tokens, and the student ",
          job.vocabulary.sampled, ". Distillation needs two models with one tokenizer.");
  const int64_t length = job.workload.training.value().length;
  require(length <= spec.max_positions, "The teacher has ", spec.max_positions,
          " positions, but a prompt with a completion of full length has ", length,
          " tokens. Set max_model_len=", spec.max_positions, ".");
}

std::optional<Job> split_off_generation(Job& job, const Placement* earlier, int64_t inherited) {
  if (job.options.generation_device.empty() || !job.workload.training) return {};
  EngineOptions options = job.options;
  options.device = std::exchange(options.generation_device, "");
  const std::vector<std::string> names = name_ranks(list_ranks({.device = options.device, .target = options.target}));
  if (names == job.placement.names()) return {};
  require(std::ranges::find_first_of(names, job.placement.names()) == names.end(),
          "generation_device names some of the devices that train. Name others, or leave it out.");
  require(
      job.placement.shards() == 1,
      "generation_device does not go with tensor_parallel_size. Leave it out: the shards generate where they train.");
  options.start_workers = nullptr;
  const bool is_same = earlier != nullptr && earlier->names() == names;
  Job sampler{job.source, options, Placement(options, is_same ? inherited : 0), job.model_config, job.vocabulary,
              {},         {}};
  sampler.model_config.replicas = sampler.placement.replicas();
  choose_dtypes(sampler);
  sampler.model_config.offload = Offload::nothing;
  sampler.model_config.expert_offload = {};
  sampler.model_config.trainable = false;
  sampler.workload.generation = job.workload.generation;
  sampler.workload.length_floor = job.workload.length_floor;
  sampler.weight_seed = job.weight_seed;
  job.generates = false;
  return sampler;
}

Job open_job(const ModelOptions& model, const EngineOptions& options, bool trainable, const Placement* earlier) {
  Job job{
      model, options, Placement(options, 0, earlier), read_model_config(model, options.max_model_len.value_or(0)), {},
      {},    {}};
  const ModelSpec& spec = job.model_config.spec;
  check_limits(options, spec);
  shard_model(job.model_config.spec, job.placement.shards());
  job.model_config.replicas = job.placement.replicas();
  if (job.source.name.empty()) job.source.name = model.folder.string();
  job.model_config.trainable = trainable;
  job.model_config.slots = choose_slots(options, job.model_config);
  require_one_of("kv_cache_dtype", options.kv_cache_dtype, {"auto", "fp8", "fp8_e4m3"});
  job.model_config.fp8_cache = options.kv_cache_dtype != "auto";
  job.generates = spec.task == Task::language;
  job.grows = !trainable && job.generates;
  job.weight_seed = options.seed;
  choose_dtypes(job);
  job.vocabulary = make_vocabulary(spec, model);
  job.workload.generation = {
      .least_length = options.max_model_len.value_or(std::min(kLeastUsefulLength, spec.max_positions)),
      .most_length = options.max_model_len.value_or(spec.max_positions),
      .typical_length = kTypicalLength,
      .spare_pages = ceil_div(whole_module_bytes(job.model_config), job.model_config.cache_layout().page_bytes())};
  if (trainable) job.notes = spec.notes;
  if (job.model_config.adapter) std::ranges::copy(job.model_config.adapter->notes(), std::back_inserter(job.notes));
  if (trainable && job.model_config.adapter && spec.mixture.layers > 0)
    job.notes.push_back(describe_expert_training(spec, *job.model_config.adapter));
  return job;
}

void share_workload(Job& job) {
  const int replicas = job.placement.replicas();
  GenerationWorkload& generation = job.workload.generation;
  if (replicas == 1) return;
  if (generation.sequences)
    generation.sequences = round_up(ceil_div(*generation.sequences, replicas), generation.group);
  if (!job.workload.training) return;
  TrainingWorkload& training = *job.workload.training;
  // Each replica has whole groups, and the longest rows may fall to one.
  training.step_tokens = std::max(ceil_div(training.step_tokens, replicas), training.groups.most_rows);
  training.step_sequences = std::max(ceil_div(training.step_sequences, replicas), training.groups.size + 1);
  std::erase_if(training.typical_step, [&, first = training.typical_step.data()](const int64_t& row) {
    return (&row - first) / training.groups.size % replicas != 0;
  });
}

ParameterCount count_parameters(const ModelOptions& model) {
  const ModelConfig config = read_model_config(model);
  Device device(std::make_unique<DryBackend>(Target{}), {}, DryBackend::kUnbounded);
  const Model dry(device, config);
  const auto count = [](const std::vector<NamedTensor>& tensors) {
    std::set<std::string> names;  // A tied head's own copy has the embedding's name.
    int64_t total = 0;
    for (const NamedTensor& named : tensors) total += names.insert(named.name).second ? named.tensor.count() : 0;
    return total;
  };
  int64_t base = count(base_tensors(dry));
  for (const ModuleSpec& module : config.spec.table) base -= module.is_buffer ? module.cols : 0;
  const int64_t adapted = count(adapter_tensors(dry));
  if (!config.adapter) return {.total = base, .trained = base};
  for (const ModuleSpec& module : config.spec.table) {  // A trained bias is the base's own, and counts once.
    for (const Slice& slice : module.slices) {
      if (config.adapter->biases.contains(slice.name))
        base -= module.kind == ModuleKind::norm ? module.cols : slice.rows;
    }
  }
  return {.total = base + adapted, .trained = adapted};
}

}  // namespace onefit
