// What a family's file is written with: checked config fields, and the spec in the making.
#pragma once

#include <array>

#include "base/json.h"
#include "io/tensor_index.h"
#include "model/spec.h"

namespace onefit {

/// A count, within a bound that keeps every size of a model far from overflow.
int64_t size_field(const JsonFile& config, const std::string& key, int64_t most = int64_t{1} << 20);
constexpr int64_t kMaxLayers = 1024;
constexpr int64_t kMaxTokens = int64_t{1} << 26;  ///< Of a vocabulary, and of a sequence.

/// Zero if the field is absent.
float positive_field(const JsonFile& config, const std::string& key);
Activation activation_field(const JsonFile& config, const std::string& key);
ExpertActivation expert_activation_field(const JsonFile& config, const std::string& key);
Heads heads_of(const JsonFile& config, int64_t hidden, const std::string& count_key = "num_attention_heads");

/// A family calls `begin`, `add_layer` for each layer, and `end`.
struct SpecBuilder {
  const JsonFile& config;  ///< With the family's defaults.
  int64_t max_model_len;
  std::string prefix;  ///< Of the names in the decoder: "model.", or `kLanguageModelPrefix` in a wrapper.
  ModelSpec spec{};
  NormSpec norm{};

  /// Reads the fields that all families have, and adds the token embedding.
  void begin(const std::string& embedding, int64_t hidden_size, int64_t embedding_size,
             const std::string& positions_key = "max_position_embeddings");

  /// Before the layers of a mixture of experts: reads how many it has, and how many a token takes.
  void read_mixture(const char* count_key, const char* top_k_key);

  /// For modules outside the layers, and for those of the next layer.
  TableWriter writer() { return {spec.table, "", spec.hidden_size, norm}; }
  TableWriter layer_writer(const std::string& prefix);
  void add_layer(Layer layer);

  /// Adds the final norm, unless its name is empty, and the head.
  void end(const std::string& final_norm);

  /// Both append to `ModelSpec::rope_tables`. The second takes the config's own, for whole heads.
  void add_rope(Json parameters, int head_dim);
  void add_rope(int head_dim);

  /// The same where `rope_parameters` has an entry for each kind of layer. `theta` and `scaling` are of older configs.
  void add_rope_of(const char* layer_type, double theta, const Json::object_t& scaling, int head_dim);
};

struct Family {
  const char* model_type;
  const char* class_prefix;
  void (*describe)(SpecBuilder&);
  const char* defaults;  ///< JSON: transformers' values for fields that a config may leave out.
  const char* language_class = "ForCausalLM";
  const char* reward_class = "ForSequenceClassification";  ///< Null if transformers has none.
  /// The config as it is run and saved, if that differs from the file's.
  Json (*rewrite)(const JsonFile&) = nullptr;
};

/// A multimodal model, of which the text model is run: that is described by `text_config`, and its names start with
/// `SpecBuilder::prefix`.
struct Wrapper {
  const char* model_type;
  const char* class_prefix;
  std::array<const Family*, 2> text_families;  ///< The first is the default, and the second is optional.
  bool ties_by_default = false;                ///< Whatever the text family's default is.
  const char* reward_class = nullptr;
  const char* prefix = kLanguageModelPrefix;
};

}  // namespace onefit
