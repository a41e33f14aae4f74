// The list of the kinds of sublayer. A layer is a list of sublayers, each a branch of the residual stream.
#pragma once

#include <variant>

#include "model/ffn/experts.h"
#include "model/ffn/mlp.h"
#include "model/ffn/per_layer_input.h"
#include "model/mixers/attention.h"
#include "model/mixers/delta_net.h"
#include "model/mixers/short_conv.h"

namespace onefit {

/// Each kind has:
///
///   add(writer, ...)        static; appends its parameters to the table
///   shard(table, shards)    splits them, and itself, for tensor parallelism
///   state()                 what it keeps between the steps of generation
///   forward(branch)         from `Branch::input` to `Branch::output`
///   exported_cols()         optional: the width of an activation that later sublayers read. See `Export`
///   set_headroom(...)       optional: scales the norms of its own. See `Headroom`
///   kIsRowWise              whether it treats each token alone, and so can run in tiles
///   out                     the linear module that writes to the residual stream
using SublayerKind = std::variant<SelfAttention, ShortConvMixer, DeltaNetMixer, Mlp, ExpertBlock, PerLayerInput>;

struct Sublayer {
  SublayerKind kind;
  std::optional<ModuleId> norm{};      ///< At the start of the branch,
  bool norm_first = true;              ///< or else after the residual sum.
  std::optional<ModuleId> out_norm{};  ///< At the end of the branch.
  std::optional<ModuleId> factor{};    ///< [1, 1], with `out_norm`: multiplies the stream after the sum.
  size_t index = 0;                    ///< Among all the model's.
};

using Layer = std::vector<Sublayer>;

}  // namespace onefit
