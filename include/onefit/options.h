// Which model to open, and where.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace onefit {

/// PEFT's LoRA settings.
struct LoraOptions {
  int r = 8;
  double lora_alpha = 8;
  double lora_dropout = 0;
  bool use_rslora = false;
  /// Module names or their dotted endings. With neither this nor a pattern, the query and value projections.
  std::vector<std::string> target_modules;
  /// "all-linear", or a regular expression that must match a whole module name.
  std::string target_pattern;
  std::vector<std::string> exclude_modules;
  std::string exclude_pattern;
  std::vector<int> layers_to_transform;  ///< Empty means every layer.
};

struct ModelOptions {
  std::filesystem::path folder;     ///< A Hugging Face folder: config.json and safetensors.
  std::string name;                 ///< How saved adapters name their base. Default: the folder.
  std::string dtype = "auto";       ///< "auto", "bfloat16" or "float32".
  bool dummy = false;               ///< Seeded random weights in place of the files'.
  std::optional<LoraOptions> lora;  ///< A new adapter.
  std::filesystem::path adapter;    ///< Or a saved one: a PEFT folder.
  std::vector<int32_t> end_tokens;  ///< End a completion, beside those that the folder names.
  int64_t tokenizer_size = 0;       ///< Ids from here on are never sampled. Zero allows the whole head.
};

struct EngineOptions {
  std::string device;                             ///< "cuda:1", "cpu", "cpu:1". Default: cuda:0 if present, else cpu.
  std::string target;                             ///< Plan for this card in place of a device; nothing can run.
  std::optional<int64_t> memory_budget;           ///< The most to take, overhead included. Default: what is free.
  std::optional<double> gpu_memory_utilization;   ///< The same cap as a share of the device.
  std::optional<int64_t> max_model_len;           ///< The most tokens in a sequence.
  std::optional<int64_t> max_num_seqs;            ///< The most sequences that generate at once.
  std::optional<int64_t> max_num_batched_tokens;  ///< The most tokens in one generation step.
  std::string generation_device;                  ///< Online trainers: where rollouts run. Default: `device`.
  int64_t host_reserve = 0;    ///< Bytes that the plan sets aside for a child process, such as a judge,
  std::string reserve_device;  ///< and where. Default: the host.
  int max_logprobs = 20;
  bool enable_prefix_caching = true;
  uint64_t seed = 0;  ///< Of dummy weights, of a new adapter, and of requests that bring none.
};

}  // namespace onefit
