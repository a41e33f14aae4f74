// What a trainer may change when it takes over the weights of another.
#include <algorithm>
#include <utility>

#include "planner/job.h"
#include "planner/ranks.h"

namespace onefit {
namespace {

/// Requires something that a trainer cannot change when it takes over weights.
void keep(bool kept, const auto&... what) {
  require(kept, "This trainer takes over the weights of an earlier one, so ", what...,
          ". To change that, save the model and open the saved folder.");
}

bool is_same_adapter(const std::optional<AdapterSpec>& a, const std::optional<AdapterSpec>& b) {
  if (!a || !b) return !a && !b;
  return a->modules == b->modules && a->whole == b->whole && a->tokens == b->tokens && a->biases == b->biases &&
         a->options.lora_dropout == b->options.lora_dropout && a->options.use_dora == b->options.use_dora;
}

}  // namespace

Job open_next_job(const Job& earlier, int64_t inherited, ModelOptions model, EngineOptions options) {
  const ModelConfig& held = earlier.model_config;
  require(held.trainable, "Only the engine of a trainer can be taken over; this one has no room for gradients.");
  if (options.device.empty()) {
    options.device = earlier.placement.names().size() > 1 ? earlier.options.device : earlier.placement.name();
    if (options.tensor_parallel_size == 1) options.tensor_parallel_size = earlier.placement.shards();
  }
  if (model.dtype == "auto") model.dtype = earlier.source.dtype;
  const bool asks_for_fp16 = std::exchange(model.prefers_fp16, earlier.source.prefers_fp16);
  keep(name_ranks(list_ranks(options)) == earlier.placement.names() && options.target == earlier.options.target,
       "its device must be ", join(earlier.placement.names(), ","), ", with no other target");
  keep(options.tensor_parallel_size == earlier.placement.shards(), "its tensor_parallel_size must be ",
       earlier.placement.shards());
  Job job = open_job(model, options, true, &earlier.placement);
  keep(job.model_config.weight_dtype == held.weight_dtype, "its dtype must be ", name_of(held.weight_dtype));
  keep(model.folder == earlier.source.folder, "its model must be ", earlier.source.name);
  keep(job.model_config.spec.task == held.spec.task, "it cannot change the kind of head");
  keep(job.model_config.spec.vocabulary == held.spec.vocabulary, "it cannot resize the embedding");
  keep(!held.spec.vision == !job.model_config.spec.vision, "its model must be opened ",
       held.spec.vision ? "with its vision tower" : "for text alone, and its data can have no images");
  keep(std::ranges::equal(job.model_config.spec.table, held.spec.table, {}, &ModuleSpec::is_frozen,
                          &ModuleSpec::is_frozen),
       "it must freeze the same parts");
  keep(is_same_adapter(job.model_config.adapter, held.adapter), "it cannot add, drop or change an adapter");
  keep(job.model_config.quantized == held.quantized, "its quantization_config must be the same");
  keep(job.model_config.spec.max_positions == held.spec.max_positions,
       "its max_model_len cannot change LongRoPE's factors");
  if (asks_for_fp16 && held.compute_dtype == DType::bf16)
    job.notes.emplace_back("The weights that this trainer takes over stay in bfloat16, though it asks for float16.");
  job.inherits = true;
  job.placement = Placement(options, inherited, &earlier.placement);
  const bool fp8_cache = job.model_config.fp8_cache;
  job.model_config = held;
  job.model_config.fp8_cache = fp8_cache;
  job.weight_seed = earlier.weight_seed;
  job.source.dummy = earlier.source.dummy;
  job.vocabulary.bytes = earlier.vocabulary.bytes;
  return job;
}

void choose_moments(Job& job, bool compact) {
  keep(!job.inherits || job.model_config.compact_moments == compact, "its optim must have the same number of bits");
  require(!compact || job.placement.shards() == 1,
          "An 8-bit optim does not go with tensor_parallel_size, since its checkpoints would depend on the shards.");
  job.model_config.compact_moments = compact;
}

}  // namespace onefit
