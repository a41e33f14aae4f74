// What a job's weights are stored and computed in.
#include "checkpoint/bitsandbytes.h"
#include "checkpoint/folders.h"
#include "engine/job.h"

namespace onefit {
namespace {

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

}  // namespace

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

void choose_dtypes(Job& job) {
  choose_dtypes(job.blueprint, job.source, job.placement);
  for (Classifier& classifier : job.classifiers) choose_dtypes(classifier.blueprint, classifier.source, job.placement);
}

}  // namespace onefit
