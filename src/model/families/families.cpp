// The list of the families, and what reading a config has in common for all.
#include "model/families/families.h"

#include <strings.h>

#include <algorithm>
#include <set>

#include "io/tensor_index.h"
#include "model/families/builder.h"
#include "model/heads/scalar.h"

namespace onefit {

extern const Family kGemma2, kGemma3Text, kGemma4Text, kGemma4UnifiedText, kGpt2, kGranite, kGranite4, kLfm2, kLlama,
    kMinistral3, kMistral, kOlmo2, kOlmo3, kOpt, kPhi3, kQwen2, kQwen3, kQwen35Text, kSmolLm3;
extern const Family kGptOss, kGraniteMoe, kQwen3Moe, kQwen35MoeText;
extern const Wrapper kGemma3, kGemma4, kGemma4Unified, kMistral3, kQwen35, kQwen35Moe;
extern const Wrapper kIdefics3, kQwen3Vl, kSmolVlm;

namespace {

constexpr const Family* kFamilies[] = {&kGemma2,     &kGemma3Text,    &kGemma4Text, &kGemma4UnifiedText,
                                       &kGpt2,       &kGranite,       &kLfm2,       &kLlama,
                                       &kMinistral3, &kMistral,       &kOlmo2,      &kOlmo3,
                                       &kOpt,        &kPhi3,          &kQwen2,      &kQwen3,
                                       &kQwen35Text, &kSmolLm3,       &kGptOss,     &kGraniteMoe,
                                       &kQwen3Moe,   &kQwen35MoeText, &kGranite4};
constexpr const Wrapper* kWrappers[] = {&kGemma3,    &kGemma4,   &kGemma4Unified, &kMistral3, &kQwen35,
                                        &kQwen35Moe, &kIdefics3, &kQwen3Vl,       &kSmolVlm};

/// Fields by which other families and forks change the arithmetic. A config that turns one on is not what it says,
/// unless its family has a default for it.
constexpr const char* kForeignFields[] = {
    "quantization",
    "compression_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "query_pre_attn_scalar",
    "scale_emb",
    "scale_depth",
    "scale_embedding",
    "clip_qkv",
    "alibi",
    "use_qk_norm",
    "qk_layernorm",
    "parallel_attn",
    "use_parallel_residual",
    "rope_interleaved",
    "no_rope_layers",
    "num_local_experts",
    "num_experts",
    "dual_chunk_attention_config",
    "attention_chunk_size",
    "use_mrope",
    "add_cross_attention",
    "use_bidirectional_attention",
    "per_layer_config",
    "pruned_heads",
};

/// A saved model has neither the folder's code nor its names for files.
std::string as_saved(Json config) {
  for (const char* key : {"auto_map", "transformers_weights"}) config.erase(key);
  return config.dump();
}

void check_class(const JsonFile& config, Task task, const char* prefix, const char* ending) {
  if (ending == nullptr) config.refuse("model_type", "transformers has no reward model of it");
  const auto architectures = config.get<std::vector<std::string>>("architectures", {});
  const std::string wanted = concat(prefix, ending);
  // Early Llama files spell it LLaMAForCausalLM.
  if (!architectures.empty() && strcasecmp(architectures[0].c_str(), wanted.c_str()) != 0) {
    config.refuse("architectures", concat(task == Task::reward ? "a reward model" : "a model to train or generate with",
                                          " of this model_type must be a ", wanted));
  }
}

const Family& find_family(const JsonFile& config, Task task) {
  const auto* found = std::ranges::find(kFamilies, config.get<std::string>("model_type"), &Family::model_type);
  if (found == std::end(kFamilies)) {
    const auto architectures = config.get<std::vector<std::string>>("architectures", {});
    std::set<std::string> known;
    for (const Family* each : kFamilies) known.insert(each->model_type);
    for (const Wrapper* each : kWrappers) known.insert(each->model_type);
    config.refuse("model_type", concat(architectures.empty() ? "" : architectures[0] + " is not built. ",
                                       "The families are: ", join(known)));
  }
  const Family& family = **found;
  check_class(config, task, family.class_prefix, task == Task::reward ? family.reward_class : family.language_class);
  return family;
}

const Family& find_text_family(const Wrapper& wrapper, const JsonFile& text) {
  const auto [usual, other] = wrapper.text_families;
  const auto type = text.get<std::string>("model_type", usual->model_type);
  if (other == nullptr || type == usual->model_type) return *usual;
  if (type != other->model_type)
    text.refuse("model_type", concat("it must be ", usual->model_type, " or ", other->model_type));
  return *other;
}

ModelSpec describe_text_model(const Family& family, const JsonFile& config, Task task, int64_t max_model_len,
                              const char* prefix) {
  Json given = family.rewrite != nullptr ? family.rewrite(config) : config.object();
  const Json defaults = Json::parse(family.defaults);
  Json fields = defaults;
  fields.update(given);
  // Null turns other fields off, but asks for the family's own RoPE.
  if (const char* key = "rope_parameters"; defaults.contains(key) && fields[key].is_null()) fields[key] = defaults[key];
  const JsonFile completed(config.origin(), fields);
  for (const char* field : kForeignFields) {
    if (completed.is_on(field) && !defaults.contains(field))
      completed.refuse(field, "it changes the arithmetic in a way that is not built");
  }
  if (!completed.get("is_causal", true)) completed.refuse("is_causal", "attention is always causal");

  SpecBuilder builder{completed, max_model_len, prefix};
  builder.spec.config = as_saved(std::move(given));
  family.describe(builder);
  if (task == Task::reward) {
    use_scalar_head(config, builder.spec);
    builder.spec.lookup.padding_token = completed.get("pad_token_id", -1);
  }
  return std::move(builder.spec);
}

ModelSpec describe_wrapper(const Wrapper& wrapper, const JsonFile& config, Task task, int64_t max_model_len) {
  check_class(config, task, wrapper.class_prefix,
              task == Task::reward ? wrapper.reward_class : "ForConditionalGeneration");
  const std::string origin = config.origin() + ": text_config";
  Json text = config.get<Json::object_t>("text_config");
  const Family& family = find_text_family(wrapper, {origin, text});
  text["model_type"] = family.model_type;
  text["architectures"] = Json::array({concat(family.class_prefix, family.language_class)});
  if (wrapper.ties_by_default) text.emplace("tie_word_embeddings", true);
  for (const char* key : {"eos_token_id", "tie_word_embeddings", "quantization_config", "quantization",
                          "compression_config", "dtype", "torch_dtype", "id2label", "num_labels"}) {
    if (config.has(key)) text[key] = config.object()[key];
  }
  ModelSpec spec = describe_text_model(family, {origin, text}, task, max_model_len, wrapper.prefix);
  spec.wrapper_config = as_saved(config.object());
  return spec;
}

}  // namespace

std::optional<JsonFile> as_classifier(const JsonFile& config) {
  const auto architectures = config.get<std::vector<std::string>>("architectures", {});
  if (!architectures.empty() && architectures[0].ends_with("ForSequenceClassification")) return {};
  const auto class_of = [&config](const auto& kind) {
    if (kind.reward_class == nullptr) config.refuse("model_type", "transformers has no reward model of it");
    return concat(kind.class_prefix, kind.reward_class);
  };
  const auto* wrapper = std::ranges::find(kWrappers, config.get<std::string>("model_type"), &Wrapper::model_type);
  Json fields = config.object();
  fields["architectures"] = Json::array(
      {wrapper != std::end(kWrappers) ? class_of(**wrapper) : class_of(find_family(config, Task::language))});
  fields["id2label"] = {{"0", "LABEL_0"}};
  fields["label2id"] = {{"LABEL_0", 0}};
  fields.erase("num_labels");
  return JsonFile(config.origin(), fields);
}

ModelSpec describe_family(const JsonFile& config, Task task, int64_t max_model_len) {
  const auto* wrapper = std::ranges::find(kWrappers, config.get<std::string>("model_type"), &Wrapper::model_type);
  if (wrapper != std::end(kWrappers)) return describe_wrapper(**wrapper, config, task, max_model_len);
  return describe_text_model(find_family(config, task), config, task, max_model_len, "model.");
}

}  // namespace onefit
