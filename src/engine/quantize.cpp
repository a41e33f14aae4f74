#include "onefit/quantize.h"

#include "backends/dry/dry.h"
#include "checkpoint/folders.h"
#include "checkpoint/quantized_folder.h"
#include "checkpoint/replace.h"
#include "planner/job.h"

namespace onefit {

void check_save_quantized(const ModelOptions& model) {
  if (!model.quantization) return;
  ModelConfig config{read_model_spec(model), {}};
  config.quantized = select_quantized(config, format_for(*model.quantization), model.quantization->skip_modules);
  check_saved_experts(config);
}

void save_quantized(const ModelOptions& model, const fs::path& folder, const SaveHook& hook) {
  Job job = open_job(model, {.device = "cpu"}, false);
  ModelConfig& config = job.model_config;
  const std::optional<TensorIndex> weights = find_weights(model);
  if (!weights || !model.quantization || config.adapter || !stored_formats(config.spec, *weights).empty())
    fail("save_quantized takes a quantization, and the files of a dense model with no adapter.");
  check_saved_experts(config);
  require(!config.quantized.empty(), "The quantization skips every module of ", model.folder.string(), ".");
  const TensorIndex matrices = with_experts_apart(config, *weights);
  prepare_save(config, model, folder, true);

  const Target& target = job.placement.target();
  Device dry(std::make_unique<DryBackend>(target), target, DryBackend::kUnbounded);
  run_dummy_quantize(dry, config, matrices);
  const int64_t bytes = dry.arena().peak();
  Device device(job.placement.make_backend(0), target, bytes);
  require(device.commit(bytes), "Quantising takes ", format_bytes(bytes), " of host memory, which are not free.");
  replace_save(folder, [&](const fs::path& staged) {
    write_quantized(device, config, model.folder, matrices, staged);
    if (hook) hook(staged);
  });
}

}  // namespace onefit
