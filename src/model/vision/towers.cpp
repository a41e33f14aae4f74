// The families of vision towers.
#include "model/vision/towers.h"

#include <algorithm>
#include <cmath>

#include "model/families/builder.h"
#include "model/vision/tower.h"

namespace onefit {
namespace {

constexpr int64_t kColours = 3;
constexpr int64_t kMostPatchSide = 256;  // in pixels; and of a token, in patches
constexpr int64_t kMostSide = 1 << 16;   // in patches

struct TowerBuilder {
  ModelSpec& spec;
  const JsonFile& whole;   // the multimodal model's config
  const JsonFile& config;  // the tower's, with its family's defaults
  int64_t hidden;
  VisionTower tower{};

  TableWriter writer(const std::string& prefix, const NormSpec& norm) const {
    return {spec.table, prefix, hidden, norm};
  }

  void set_image_token(int32_t fallback) {
    const int32_t token = whole.get("image_token_id", whole.get("image_token_index", fallback));
    require(token >= 0 && token < spec.vocabulary, whole.origin(), ": image_token_id is ", token,
            ", which is not in the model's vocabulary.");
    tower.format.token = tower.format.embedded_token = token;
  }

  /// A convolution whose stride is its size.
  void add_patch_embedding(const std::string& name, Shape kernel) {
    tower.format.patch = size_field(config, "patch_size", kMostPatchSide);
    kernel.insert(kernel.begin(), {hidden, kColours});
    kernel.insert(kernel.end(), 2, tower.format.patch);
    tower.patch_embedding = writer("", {}).add({.kind = ModuleKind::matrix,
                                                .slices = {{name, hidden}},
                                                .cols = dense_strides(kernel)[0],
                                                .bias = true,
                                                .stored_shape = kernel});
  }

  void add_position_grid(const std::string& name, int64_t side) {
    tower.position_table = writer("", {}).add({ModuleKind::embedding, {{name, side * side}}, hidden});
  }

  Heads heads(const char* key) const {
    const auto count = static_cast<int>(size_field(config, key, 4096));
    const auto dim = static_cast<int>(hidden / count);
    if (hidden % count != 0 || dim % 2 != 0 || dim > kMaxHeadDim)
      config.refuse(key, concat("the heads must share hidden_size evenly, in an even size up to ", kMaxHeadDim));
    return {count, count, dim};
  }

  /// Axial RoPE: each of the axes in turn has the frequencies of half a head. Row is 0, and column 1.
  size_t add_rope(int head_dim, std::initializer_list<int> axes) const {
    const JsonFile rope(config.origin() + ": RoPE", rope_parameters(config));
    if (const auto type = rope.get<std::string>("rope_type"); type != "axial" && type != "default")
      rope.refuse("rope_type", "a vision tower's is axial");
    require(head_dim % 4 == 0, config.origin(), ": the size of a head must be a multiple of 4.");
    const Json base{{"rope_theta", rope.get<double>("rope_theta")}};
    const std::vector<float> half = make_rope_table({rope.origin(), base}, head_dim / 2, 0, 0).frequencies;
    RopeTable table{.axes = 2};
    for (const int axis : axes) {
      table.frequencies.insert(table.frequencies.end(), half.begin(), half.end());
      table.axis_of.resize(table.frequencies.size(), axis);
    }
    spec.rope_tables.push_back(std::move(table));
    return spec.rope_tables.size() - 1;
  }

  /// A layer with a norm before each branch, and biases everywhere.
  void add_layer(const TableWriter& own, const std::string& norm, const Heads& heads, SelfAttention::Options names,
                 const std::string& mlp, std::optional<size_t> rope_table = {}) {
    names.qkv_bias = names.out_bias = true;
    const ModuleId attention_norm = own.add_norm(norm + "1");
    SelfAttention attention = SelfAttention::add(own, heads, names);
    attention.rope_table = rope_table;
    attention.looks_ahead = true;
    const ModuleId mlp_norm = own.add_norm(norm + "2");
    const Mlp::Options options{.in = {mlp + "1"},
                               .out = mlp + "2",
                               .width = size_field(config, "intermediate_size"),
                               .activation = activation_field(config, "hidden_act"),
                               .gated = false,
                               .bias = true};
    tower.layers.emplace_back(Layer{{attention, attention_norm}, {Mlp::add(own, options), mlp_norm}});
  }

  /// The one that follows all the layers.
  Projector& begin_projectors() {
    tower.first_of_projectors = spec.table.size();
    return tower.projectors.emplace_back(Projector{.after_layers = static_cast<int>(tower.layers.size())});
  }

  /// Lets an image's tokens see each other in the text model.
  void make_bidirectional(bool in_sliding_layers_alone) {
    tower.format.is_bidirectional = true;
    for (Layer& layer : spec.layers) {
      auto& attention = std::get<SelfAttention>(layer.front().kind);
      attention.looks_ahead = !in_sliding_layers_alone || attention.heads.window > 0;
    }
  }
};

/// Pair i of the text model's RoPE takes axis i mod 3, for as long as that axis's section lasts, and else the time.
void use_mrope(TowerBuilder& builder, const std::vector<int>& usual_sections) {
  const JsonFile text(builder.whole.origin(), Json::parse(builder.spec.config));
  const JsonFile rope(text.origin() + ": RoPE", rope_parameters(text));
  const auto sections = rope.get("mrope_section", usual_sections);
  if (sections.size() != 3) rope.refuse("mrope_section", "it must have three numbers");
  if (!rope.get("mrope_interleaved", true)) rope.refuse("mrope_interleaved", "this family's axes are interleaved");
  RopeTable& table = builder.spec.rope_tables.front();
  table.axes = 3;
  for (int pair = 0; pair < std::ssize(table.frequencies); ++pair)
    table.axis_of.push_back(pair / 3 < sections[pair % 3] ? pair % 3 : 0);
  builder.tower.format.has_mrope = true;
}

void add_qwen_merger(const TowerBuilder& builder, Projector& projector, const std::string& name, bool norms_tokens) {
  const TableWriter writer = builder.writer("model.visual." + name, {.epsilon = 1e-6F, .layer_norm = true});
  const int64_t width = builder.hidden * builder.tower.format.patches_per_token();
  projector.norm = writer.add_norm(".norm", norms_tokens ? width : builder.hidden);
  projector.inner = writer.add_linear({{".linear_fc1", width}}, width, true);
  projector.out = writer.add_linear({{".linear_fc2", builder.spec.hidden_size}}, width, true);
}

void add_qwen_tower(TowerBuilder& builder) {
  const JsonFile& config = builder.config;
  VisionTower& tower = builder.tower;
  if (size_field(config, "out_hidden_size") != builder.spec.hidden_size)
    config.refuse("out_hidden_size", "it must be the text model's hidden_size");
  const int64_t positions = size_field(config, "num_position_embeddings");
  const auto side = static_cast<int64_t>(std::sqrt(positions));
  if (side * side != positions) config.refuse("num_position_embeddings", "it must be a square");
  tower.format.merge = size_field(config, "spatial_merge_size", kMostPatchSide);
  tower.frames = size_field(config, "temporal_patch_size", 16);
  builder.add_patch_embedding("model.visual.patch_embed.proj", {tower.frames});
  builder.add_position_grid("model.visual.pos_embed", side);
  const Heads heads = builder.heads("num_heads");
  const size_t rope_table = builder.add_rope(heads.dim, {0, 1});
  for (int64_t layer = 0; layer < size_field(config, "depth", kMaxLayers); ++layer) {
    builder.add_layer(
        builder.writer(concat("model.visual.blocks.", layer, "."), {.epsilon = 1e-6F, .layer_norm = true}), "norm",
        heads, {.qkv = {"attn.qkv"}, .out = "attn.proj"}, "mlp.linear_fc", rope_table);
  }
  add_qwen_merger(builder, builder.begin_projectors(), "merger", false);
}

void qwen3_vl(TowerBuilder& builder) {
  builder.set_image_token(151655);
  use_mrope(builder, {24, 20, 20});
  add_qwen_tower(builder);
  const char* key = "deepstack_visual_indexes";
  const auto layers = builder.config.get<std::vector<int>>(key, {8, 16, 24});
  if (layers.size() > builder.spec.layers.size()) builder.config.refuse(key, "the text model has fewer layers");
  for (int previous = -1; const int layer : layers) {
    if (layer <= std::exchange(previous, layer) || layer >= std::ssize(builder.tower.layers))
      builder.config.refuse(key, "it must name layers of the tower, in rising order");
    const std::string name = concat("deepstack_merger_list.", builder.tower.projectors.size() - 1);
    add_qwen_merger(builder, builder.tower.projectors.emplace_back(Projector{.after_layers = layer + 1}), name, true);
  }
}

void qwen3_5_tower(TowerBuilder& builder) {
  builder.set_image_token(248056);
  use_mrope(builder, {11, 11, 10});
  add_qwen_tower(builder);
}

void add_siglip(TowerBuilder& builder, const std::string& prefix) {
  const JsonFile& config = builder.config;
  VisionTower& tower = builder.tower;
  const NormSpec norm{.epsilon = config.get("layer_norm_eps", 1e-6F), .layer_norm = true};
  builder.add_patch_embedding(prefix + "embeddings.patch_embedding", {});
  tower.format.fixed_side = size_field(config, "image_size", kMostSide) / tower.format.patch;
  if (tower.format.fixed_side == 0) config.refuse("image_size", "it must be at least patch_size");
  builder.add_position_grid(prefix + "embeddings.position_embedding", tower.format.fixed_side);
  for (int64_t layer = 0; layer < size_field(config, "num_hidden_layers", kMaxLayers); ++layer) {
    builder.add_layer(builder.writer(concat(prefix, "encoder.layers.", layer, "."), norm), "layer_norm",
                      builder.heads("num_attention_heads"), {.out = "self_attn.out_proj"}, "mlp.fc");
  }
  tower.final_norm = builder.writer(prefix, norm).add_norm("post_layernorm");
}

void smolvlm(TowerBuilder& builder) {
  builder.set_image_token(128257);
  add_siglip(builder, "model.vision_model.");
  ImageFormat& format = builder.tower.format;
  format.merge = builder.whole.has("scale_factor") ? size_field(builder.whole, "scale_factor", kMostPatchSide) : 2;
  require(format.fixed_side % format.merge == 0, builder.whole.origin(), ": scale_factor must divide the ",
          format.fixed_side, " patches of an image's side.");
  Projector& projector = builder.begin_projectors();
  projector.out = builder.writer("model.connector.", {})
                      .add_linear({{"modality_projection.proj", builder.spec.hidden_size}},
                                  builder.hidden * format.patches_per_token());
}

void gemma3_tower(TowerBuilder& builder) {
  builder.set_image_token(262144);
  builder.make_bidirectional(false);
  add_siglip(builder, "model.vision_tower.");
  builder.spec.unused_modules.insert(builder.spec.unused_modules.end(), {"vision_tower.head", "vision_model.head"});
  ImageFormat& format = builder.tower.format;
  const char* key = "mm_tokens_per_image";
  const int64_t tokens = builder.whole.has(key) ? size_field(builder.whole, key) : 256;
  format.merge = std::max<int64_t>(1, format.fixed_side / static_cast<int64_t>(std::sqrt(tokens)));
  require(format.fixed_side % format.merge == 0 && format.fixed_tokens() == tokens, builder.whole.origin(), ": ", key,
          " must be a square whose side divides the ", format.fixed_side, " patches of an image's.");
  const TableWriter writer = builder.writer("model.multi_modal_projector.",
                                            {.epsilon = builder.config.get("layer_norm_eps", 1e-6F), .gain_offset = 1});
  Projector& projector = builder.begin_projectors();
  projector.pool_scale = 1;
  projector.norm = writer.add_norm("mm_soft_emb_norm");
  projector.out = writer.add({.kind = ModuleKind::matrix,
                              .slices = {{"mm_input_projection_weight", builder.spec.hidden_size}},
                              .cols = builder.hidden,
                              .is_transposed = true,
                              .is_bare = true});
}

void add_gemma4_encoder(TowerBuilder& builder, const NormSpec& norm) {
  const JsonFile& config = builder.config;
  VisionTower& tower = builder.tower;
  ImageFormat& format = tower.format;
  format.patch = size_field(config, "patch_size", kMostPatchSide);
  format.merge = size_field(config, "pooling_kernel_size", kMostPatchSide);
  format.longest_side = size_field(config, "position_embedding_size", kMostSide);
  const TableWriter embedder = builder.writer("model.vision_tower.patch_embedder.", norm);
  tower.channels_last = true;
  tower.patch_embedding = embedder.add_linear({{"input_proj", builder.hidden}}, kColours * format.patch * format.patch);
  tower.positions = PatchPositions::by_axis;
  tower.position_table = embedder.add({.kind = ModuleKind::embedding,
                                       .slices = {{"position_embedding_table", 2 * format.longest_side}},
                                       .cols = builder.hidden,
                                       .is_bare = true,
                                       .stored_shape = Shape{2, format.longest_side, builder.hidden}});
  ClippedLayer::Options options{.heads = heads_of(config, builder.hidden),
                                .width = size_field(config, "intermediate_size"),
                                .activation = activation_field(config, "hidden_activation"),
                                .clips = config.is_on("use_clipped_linears")};
  options.heads.query_scale = 1;
  options.rope_tables = {builder.add_rope(options.heads.dim, {1}), builder.add_rope(options.heads.dim, {0})};
  for (int64_t layer = 0; layer < size_field(config, "num_hidden_layers", kMaxLayers); ++layer) {
    const TableWriter writer = builder.writer(concat("model.vision_tower.encoder.layers.", layer, "."), norm);
    tower.layers.emplace_back(ClippedLayer::add(writer, options));
  }
}

void gemma4_tower(TowerBuilder& builder) {
  VisionTower& tower = builder.tower;
  builder.set_image_token(258880);
  tower.format.embedded_token = std::clamp<int32_t>(builder.spec.lookup.padding_token, 0, builder.spec.vocabulary - 1);
  if (Json::parse(builder.spec.config).value("use_bidirectional_attention", Json()) == "vision")
    builder.make_bidirectional(true);
  // The model itself takes the processor's values from [0, 1] to [-1, 1].
  for (float& scale : tower.pixel_scale) scale *= 2;
  for (float& shift : tower.pixel_shift) shift = 2 * shift - 1;
  const NormSpec norm{.epsilon = builder.config.get("rms_norm_eps", 1e-6F)};
  add_gemma4_encoder(builder, norm);

  Projector& projector = builder.begin_projectors();
  projector.pool_scale = std::sqrt(static_cast<float>(builder.hidden));
  if (builder.config.is_on("standardize")) {
    projector.mean = builder.writer("model.vision_tower.", norm).add_buffer("std_bias", builder.hidden);
    projector.gain = builder.writer("model.vision_tower.", norm).add_buffer("std_scale", builder.hidden);
  }
  projector.plain_norm = {
      .kind = ModuleKind::norm, .cols = builder.hidden, .norm = {.epsilon = norm.epsilon, .gain_offset = 1}};
  projector.out = builder.writer("model.embed_vision.", norm)
                      .add_linear({{"embedding_projection", builder.spec.hidden_size}}, builder.hidden);
}

struct TowerFamily {
  const char* model_type;  // of the whole model
  void (*describe)(TowerBuilder&);
  const char* defaults;  // JSON: transformers' values for fields that vision_config may leave out
};

constexpr const char* kQwenTowerDefaults = R"({"depth": 27, "hidden_size": 1152, "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304, "num_heads": 16, "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
    "out_hidden_size": 3584, "num_position_embeddings": 2304, "rope_theta": 10000})";
constexpr const char* kSmolVlmTowerDefaults = R"({"hidden_size": 1152, "intermediate_size": 3072, "patch_size": 32,
    "num_hidden_layers": 12, "num_attention_heads": 16, "image_size": 224, "hidden_act": "gelu_pytorch_tanh"})";
constexpr const char* kSiglipDefaults = R"({"hidden_size": 768, "intermediate_size": 3072, "patch_size": 16,
    "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224, "hidden_act": "gelu_pytorch_tanh"})";
constexpr const char* kGemma4TowerDefaults = R"({"hidden_size": 768, "intermediate_size": 3072, "patch_size": 16,
    "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "rope_theta": 100,
    "hidden_activation": "gelu_pytorch_tanh", "pooling_kernel_size": 3, "position_embedding_size": 10240})";

constexpr TowerFamily kTowerFamilies[] = {
    {"gemma3", gemma3_tower, kSiglipDefaults},          {"gemma4", gemma4_tower, kGemma4TowerDefaults},
    {"idefics3", smolvlm, kSmolVlmTowerDefaults},       {"qwen3_5", qwen3_5_tower, kQwenTowerDefaults},
    {"qwen3_5_moe", qwen3_5_tower, kQwenTowerDefaults}, {"qwen3_vl", qwen3_vl, kQwenTowerDefaults},
    {"smolvlm", smolvlm, kSmolVlmTowerDefaults}};

}  // namespace

void add_vision_tower(ModelSpec& spec, const JsonFile& config, const VisionOptions& options) {
  const auto* family =
      std::ranges::find(kTowerFamilies, config.get<std::string>("model_type"), &TowerFamily::model_type);
  if (family == std::end(kTowerFamilies))
    config.refuse("model_type", "no vision tower is built for it, so it takes no images");
  require(options.max_image_tokens >= 1, "max_image_tokens must be at least 1, not ", options.max_image_tokens, ".");
  Json fields = Json::parse(family->defaults);
  fields.update(config.get<Json::object_t>("vision_config"));
  const JsonFile own(config.origin() + ": vision_config", fields);
  for (const char* key : {"in_channels", "num_channels"}) {
    if (own.get(key, kColours) != kColours) own.refuse(key, "images are RGB");
  }

  const ModuleSpec head = spec.head();
  spec.table.pop_back();
  TowerBuilder builder{spec, config, own, size_field(own, "hidden_size")};
  VisionTower& tower = builder.tower;
  tower.format.longest_side = kMostSide;
  tower.pixel_scale = options.pixel_scale;
  tower.pixel_shift = options.pixel_shift;
  family->describe(builder);
  tower.max_image_tokens = tower.format.fixed_side > 0 ? tower.format.fixed_tokens() : options.max_image_tokens;
  for (ModuleId id = tower.patch_embedding; id < spec.table.size(); ++id) {
    spec.table[id].is_frozen =
        id < tower.first_of_projectors ? options.freeze_vision_tower : options.freeze_multi_modal_projector;
  }
  spec.table.push_back(head);
  spec.vision = std::make_shared<const VisionTower>(std::move(tower));
}

}  // namespace onefit
