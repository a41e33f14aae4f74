// Which model to open, and where.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "onefit/images.h"

namespace onefit {

/// PEFT's LoRA settings.
struct LoraOptions {
  int r = 8;
  double lora_alpha = 8;
  double lora_dropout = 0;
  bool use_rslora = false;
  /// Module names or their dotted endings. With neither this nor a pattern, what makes the queries and values.
  std::vector<std::string> target_modules;
  /// "all-linear", or a regular expression that must match a whole module name.
  std::string target_pattern;
  std::vector<std::string> exclude_modules;
  std::string exclude_pattern;
  std::vector<int> layers_to_transform;  ///< Empty means every layer.
  /// Regular expressions for dotted endings. The first that matches a module gives its `r` or `lora_alpha`.
  std::vector<std::pair<std::string, int>> rank_pattern;
  std::vector<std::pair<std::string, double>> alpha_pattern;
  std::vector<std::string> modules_to_save;  ///< Modules, or their parents, of which the adapter has a whole copy.
  bool gaussian_start = false;  ///< A is normal with a deviation of 1 / rank, not uniform within 1 / sqrt(inputs).
  bool use_dora = false;        ///< Also trains the length of each row of the adapted matrix.
  /// Parameters or their dotted endings, such as "experts.down_proj". No exclusion or choice of layers applies to them.
  std::vector<std::string> target_parameters{};
  bool default_targets = true;  ///< Whether the lack of target modules and of a pattern means the family's usual ones.
  /// For the embedding or the head, by its dotted ending, the tokens whose rows are trained. "" is the embedding.
  std::map<std::string, std::vector<int32_t>> trainable_token_indices{};
  std::string bias =
      "none";  ///< The base's biases that are trained: or "all", or "lora_only" for the adapted modules'.
};

/// For quantising while loading: to bitsandbytes' four bits, or to FP8 with a scale for each row.
struct QuantizationOptions {
  std::string quant_type = "nf4";  ///< Or "fp4", or "fp8".
  bool double_quant = false;       ///< With four bits, the scales of the blocks take 8 bits each, not 32.
  /// The linear modules that stay as they are: endings, or regular expressions for beginnings. Default: the head.
  std::optional<std::vector<std::string>> skip_modules;
};

/// Where a tensor lies in a file that has no safetensors header, such as PyTorch's .bin.
struct TensorEntry {
  std::string name;
  std::string type;  ///< As safetensors spells it: "F32", "BF16", "F16", "U8".
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  ///< In elements.
  std::filesystem::path file;
  int64_t offset = 0;  ///< Of its first element, in bytes.
};

struct ModelOptions {
  std::filesystem::path folder;     ///< A Hugging Face folder: config.json and the weights.
  std::string name;                 ///< How saved adapters name their base. Default: the folder.
  std::string dtype = "auto";       ///< "auto", "bfloat16", "float16" or "float32".
  bool dummy = false;               ///< Seeded random weights in place of the files'.
  std::optional<LoraOptions> lora;  ///< A new adapter.
  std::filesystem::path adapter;    ///< Or a saved one: a PEFT folder.
  std::vector<int32_t> end_tokens;  ///< End a completion, beside those that the folder names.
  int64_t tokenizer_size = 0;       ///< Ids from here on are never sampled. Zero allows the whole head.
  /// Quantise while loading. Files that are in 4 bits already are read as they are.
  std::optional<QuantizationOptions> quantization;
  /// If given, these are read in place of the safetensors of `folder` and of `adapter`.
  std::vector<TensorEntry> tensors, adapter_tensors;
  std::string config_overrides{};  ///< A JSON object, whose fields replace those of config.json.
  /// Of a reward model: the longest prompt with a whole completion, in its own tokens, if the caller has counted it.
  int64_t max_input_length = 0;
  /// Opens it as a sequence classifier with one label. A language model's folder then gets a new, seeded head.
  bool scalar_head = false;
  /// Of such a model, whose value is read at the last token that is not this one. Default: that of config.json.
  std::optional<int32_t> pad_token{};
  /// Resizes the embedding and the head, whose new rows are the mean of the old ones. Zero leaves them as they are.
  int64_t vocab_size = 0;
  std::string revision{};     ///< The hub's commit of `name`, which saved adapters record.
  bool prefers_fp16 = false;  ///< The dtype "auto" is fp16 on every GPU, and not only on those with no bf16.
  std::optional<VisionOptions> vision{};  ///< Loads the vision tower. Without this the model reads only text.
};

/// vLLM's `speculative_config`. Drafts change how fast the tokens come, and not which.
struct SpeculativeOptions {
  std::string method = "ngram";    ///< Or "draft_model" or "mtp".
  int num_speculative_tokens = 4;  ///< The most drafts of a sequence in one step.
  int prompt_lookup_min = 2;       ///< The shortest n-gram that counts as a match,
  int prompt_lookup_max = 16;      ///< and the length beyond which matches count alike.
  bool adaptive = true;            ///< Drafts only as far as that pays. Otherwise as far as a step has room.
  ModelOptions model{};            ///< Of "draft_model".
};

using Environment = std::map<std::string, std::string>;

struct EngineOptions {
  /// "cuda:1", "cpu", "cpu:1", or several with commas between them. Default: cuda:0 if present, else cpu.
  std::string device;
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
  std::string kv_cache_dtype = "auto";  ///< Or "fp8", which vLLM also calls "fp8_e4m3".
  std::optional<SpeculativeOptions> speculative{};
  /// Lets each request bring an adapter. `max_loras` different ones can be in a batch.
  bool enable_lora = false;
  int max_loras = 1;
  int max_lora_rank = 16;
  uint64_t seed = 0;           ///< Of dummy weights, of a new adapter, and of requests that bring none.
  double wait_for_memory = 0;  ///< Seconds to wait for other processes to make room, when planning and when loading.
  /// Called a few times a second while waiting, the first time with the reason. It may throw to give up.
  std::function<void(const std::string&)> on_wait;
  /// Adds to the plan's settings the longest row and the most sequences that the budget allows.
  bool find_limits = false;

  /// So many neighbours in the list of devices share one copy of the model. With no list, the first so many are taken.
  int tensor_parallel_size = 1;
  /// Seconds for which a rank may take to start, or stay in one op.
  double ddp_timeout = 1800;
  /// Runs the program `onefit_worker` for each rank, with these variables, on the machine that has its device. Returns
  /// what kills them all, which must not throw. Default: they are children of this process.
  std::function<std::function<void()>(const std::vector<Environment>&)> start_workers{};
  std::string driver_host = "127.0.0.1";  ///< Where workers reach this process.
};

}  // namespace onefit
