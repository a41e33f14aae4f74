#include "engine/identify.h"

#include <bit>

#include "checkpoint/folders.h"
#include "train/checkpoints/checkpoints.h"

namespace onefit {
namespace {

std::string describe_quantization(const Formats& formats) {
  return formats.empty() ? "none" : describe(formats.begin()->second);
}

std::string describe_adapter(const ModelOptions& source) {
  if (source.adapter.empty()) return "none";
  const TensorIndex index = source.adapter_tensors.empty() ? index_file(source.adapter / kAdapterWeights)
                                                           : index_entries(source.adapter, source.adapter_tensors);
  return "fingerprint " + fingerprint_tensors(index);
}

std::string describe_teacher(const ModelOptions& source) {
  const std::optional<TensorIndex> weights = find_weights(source);
  return concat(weights ? "fingerprint " + fingerprint_base(read_model_spec(source), *weights) : "dummy",
                " with the adapter ", describe_adapter(source));
}

}  // namespace

void add_example(Fingerprint& fingerprint, const Tokens& prompt) { fingerprint.add_all(prompt); }

void add_example(Fingerprint& fingerprint, const Row& row) {
  fingerprint.add_all(row.input_ids);
  fingerprint.add_all(row.labels.empty() ? row.input_ids : row.labels);
}

void add_example(Fingerprint& fingerprint, const Pair& pair) {
  for (const Tokens* part : {&pair.prompt, &pair.chosen, &pair.rejected}) fingerprint.add_all(*part);
  if (pair.margin != 0) fingerprint.add(std::bit_cast<uint64_t>(pair.margin));
}

void add_example(Fingerprint& fingerprint, const Unpaired& example) {
  for (const Tokens& part : {example.prompt, example.completion, Tokens{example.label ? 1 : 0}})
    fingerprint.add_all(part);
}

RunIdentity identify_run(const Job& job, const TrainOptions& train, const Method& method, const Fingerprint& rows) {
  const ModelSpec& spec = job.model_config.spec;
  const TrainingWorkload& workload = job.workload.training.value();
  const std::optional<TensorIndex> weights = find_weights(job.source);
  RunIdentity identity{.config = spec.config,
                       .weights = weights ? fingerprint_base(spec, *weights) : concat("dummy ", job.weight_seed),
                       .settings = {{kRowsSetting, "fingerprint " + rows.text()},
                                    {"seed", concat(train.seed)},
                                    {"data_seed", train.data_seed ? concat(*train.data_seed) : "None"},
                                    {"shuffling", train.shuffle ? "on" : "off"},
                                    {"the global batch size", concat(workload.global_batch)},
                                    {"learning_rate", concat(train.learning_rate)},
                                    {"lr_scheduler_type", train.lr_scheduler_type},
                                    {"quantization_config", describe_quantization(job.model_config.quantized)}}};
  if (job.workload.teacher) identity.settings["the teacher"] = describe_teacher(*job.workload.teacher);
  if (workload.reference || method.precomputes_reference()) {
    identity.settings["the reference model's adapter"] = describe_adapter(job.source);
  } else if (const std::optional<Progress> origin =
                 job.model_config.adapter ? std::nullopt : find_progress(job.source.folder);
             origin && origin->identity) {
    // Resuming replaces every weight, so a script may just as well open one of the run's checkpoints as its model.
    identity.config = origin->identity->config;
    identity.weights = origin->identity->weights;
  }
  return identity;
}

}  // namespace onefit
