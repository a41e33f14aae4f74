// What a job's weights are stored and computed in.
#include "checkpoint/folders.h"
#include "model/headroom.h"
#include "planner/job.h"

namespace onefit {
namespace {

void check_quantized_shards(const ModelConfig& config) {
  for (const ModuleSpec& module : config.spec.table) {
    for (const Slice& slice : module.slices) {
      const auto found = config.quantized.find(slice.name);
      if (found == config.quantized.end()) continue;
      require(!config.spec.is_head(module), "With tensor_parallel_size the head cannot be quantised. Add ", slice.name,
              " to ", kSkipModulesOption, ".");
      check_shard(found->second, slice.name, module.cols, config.spec.shards);
    }
  }
}

/// Quantised files are read as they are.
void choose_formats(ModelConfig& config, const ModelOptions& source, const std::optional<TensorIndex>& weights) {
  config.quantized = weights ? stored_formats(config.spec, *weights) : Formats();
  if (const auto& declared = config.spec.declared_quantization; declared && !weights) {
    config.quantized = select_quantized(config, declared->formats[0], declared->skip_modules);
  } else if (source.quantization && config.quantized.empty()) {
    config.quantized = select_quantized(config, format_for(*source.quantization), source.quantization->skip_modules);
  }
  for (const auto& [name, format] : config.quantized) {
    require(config.adapter || !config.trainable,
            "Quantised weights cannot be trained themselves. Give a peft_config, or use a 16-bit model.");
    require(!config.adapter || !config.adapter->whole.contains(name), "modules_to_save names ", name,
            ", which the files hold quantised.");
  }
  const std::string& head = config.spec.head().name();
  const bool changes_rows =
      config.spec.stored_vocabulary > 0 || (config.adapter && config.adapter->tokens.contains(head));
  require(!changes_rows || !config.quantized.contains(head), "A quantised ", head,
          " cannot be resized, or have trainable_token_indices.");
  if (config.spec.shards > 1) check_quantized_shards(config);
}

std::optional<DType> named_dtype(const ModelOptions& source) {
  require_one_of("dtype", source.dtype, {"auto", "bfloat16", "float16", "float32"});
  for (const DTypeTraits& traits : kDTypes) {
    if (source.dtype == traits.name) return traits.dtype;
  }
  return {};
}

DType default_on_cpu(const ModelConfig& config, const std::optional<TensorIndex>& weights) {
  const DType stored = weights ? stored_dtype(config.spec, *weights) : config.spec.declared_dtype;
  const bool trains_matrices = config.trainable && (!config.adapter || !config.adapter->whole.empty());
  // With its master, a trained fp16 matrix would be no smaller.
  return stored == DType::f16 && trains_matrices ? DType::f32 : stored;
}

}  // namespace

void choose_dtypes(ModelConfig& model_config, const ModelOptions& source, const Placement& placement) {
  const std::optional<TensorIndex> weights = find_weights(source);
  choose_formats(model_config, source, weights);
  const Target& target = placement.target();
  const std::optional<DType> named = named_dtype(source);
  if (target.is_gpu()) {
    require(named != DType::bf16 || target.has_bf16(), placement.name(), " (", target.name,
            ") has no bfloat16, which takes a card and a build for compute capability 8.0 or later. ",
            "Use dtype=\"auto\", which is float16 there.");
    model_config.weight_dtype = model_config.compute_dtype =
        named.value_or(target.has_bf16() && !source.prefers_fp16 ? DType::bf16 : DType::f16);
  } else {
    model_config.compute_dtype = DType::f32;
    model_config.weight_dtype = named ? *named : default_on_cpu(model_config, weights);
  }
  const bool in_fp16 = named.value_or(model_config.compute_dtype) == DType::f16;
  model_config.scales_for_fp16 = in_fp16;
  set_headroom(model_config.spec, in_fp16 ? model_config.spec.fp16_headroom : Headroom{});
  // Other libraries would take the dtype of the files to compute in, and they leave no headroom.
  const bool avoids_fp16_files = in_fp16 && !named && model_config.spec.declared_dtype != DType::f16;
  model_config.saved_dtype = avoids_fp16_files ? std::optional(DType::bf16) : std::nullopt;
}

void choose_dtypes(Job& job) {
  choose_dtypes(job.model_config, job.source, job.placement);
  for (FrozenSource& classifier : job.classifiers)
    choose_dtypes(classifier.model_config, classifier.source, job.placement);
  if (job.teacher) choose_dtypes(job.teacher->model_config, job.teacher->source, job.placement);
  check_sharding(job);
  if (!job.draft) return;
  job.draft->source.dtype = job.source.dtype;
  job.draft->source.prefers_fp16 = job.source.prefers_fp16;
  choose_dtypes(job.draft->model_config, job.draft->source, job.placement);
}

void check_sharding(const Job& job) {
  if (job.placement.shards() == 1) return;
  require(!job.teacher,
          "Distillation does not go with tensor_parallel_size. Several devices can each hold both models.");
  const std::optional<AdapterSpec>& adapter = job.model_config.adapter;
  require(
      !adapter || (adapter->tokens.empty() && !adapter->modules.contains(job.model_config.spec.embedding().name())),
      "trainable_token_indices and LoRA on the embedding do not go with tensor_parallel_size. Name the embedding in ",
      "modules_to_save, or merge the adapter.");
}

}  // namespace onefit
