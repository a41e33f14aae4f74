// LoRA's thin GEMMs in training, each as one pass over the wide activations, with dropout's masks made on the way.
//
// Where columns are summed over or written, a lane has eight adjacent ones of rows g and g + 8, since their order is
// free as long as both operands follow it. Where rows are summed over, they go through shared memory.
#include "backends/cuda/tile.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpCols = 64;     // a cache line of each row
constexpr int kExpandBand = 512;  // rows

/// Up to `kRankTile` ranks, which share a mask.
struct RankTile {
  int first, count;
  uint64_t key;
};

struct Masks {
  const uint32_t* row_keys;
  uint32_t thresholds;  // twice
  int first_col;
  float scale;  // of what is kept

  /// All bits of the elements that are kept, of eight from `col` on.
  __device__ __forceinline__ Pairs of(uint64_t key, uint32_t row_key, int col) const {
    Pairs mask;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto draws =
          static_cast<uint32_t>(dropout_draws(key, row_key, (first_col + col) / 4U + i / 2) >> i % 2 * 32);
      // Each half's sign says whether it reaches the threshold, and then fills the half.
      asm("prmt.b32 %0, %1, 0, 0xBB99;" : "=r"(mask[i]) : "r"((draws | 0x80008000U) - thresholds));
    }
    return mask;
  }

  __device__ __forceinline__ Pairs apply(Pairs x, uint64_t key, uint32_t row_key, int col) const {
    const Pairs mask = of(key, row_key, col);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] &= mask[i];
    return x;
  }
};

template <class T>
struct Masked {
  Matrix<T> wide, thin, lora_a;  // [rows, K], [rows, R] and [R, K]
  int rows, size_k, tile_count;
  Masks masks;
  RankTile tiles[kMaxRankTiles];
};

/// A warp's 16 rows and 64 columns: `at[half of the columns][half of the rows]`.
struct WideTile {
  Pairs at[2][2];

  __device__ static int col(int half) { return 32 * half + 4 * lane_col(); }

  /// With zeros beyond `rows` and `cols`.
  template <class T>
  __device__ __forceinline__ static WideTile load(Matrix<T> from, int first_row, int rows, int first_col, int cols) {
    WideTile tile;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + lane_row() + i / 2 * 8, own = first_col + col(i % 2);
      tile.at[i % 2][i / 2] = load_pairs_if(row < rows && own < cols, from[row] + own);
    }
    return tile;
  }
};

/// Of a tile's ranks of 16 rows, as `mma`'s A operand.
template <class T>
__device__ __forceinline__ Pairs load_ranks(Matrix<T> thin, int first_row, int rows, const RankTile& tile) {
  Pairs ranks;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + lane_row() + i % 2 * 8, rank = lane_col() + i / 2 * 8;
    ranks[i] = row < rows && rank < tile.count ? *reinterpret_cast<const uint32_t*>(thin[row] + tile.first + rank) : 0;
  }
  return ranks;
}

/// thin = D(wide) · lora_aᵀ. A block takes 32 rows and `kTiles` tiles of ranks, and its warps split K.
template <class T, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarp, 2) masked_shrink(const __grid_constant__ Masked<T> op) {
  if (!kIsCompiled<T>) return;
  constexpr int kRows = 32;
  __shared__ alignas(16) float partials[kWarps][kRows][kRankTile + 8];
  // From the last rows, which the kernel before left in the L2 cache.
  const int warp = threadIdx.x / kWarp, first_row = (gridDim.y - 1 - blockIdx.y) * kRows;
  const RankTile* tiles = op.tiles + blockIdx.x * kTiles;
  const int count = op.tile_count - blockIdx.x * kTiles;
  pdl_wait();
  uint32_t row_keys[4];
  for (int i = 0; i < 4; ++i) row_keys[i] = op.masks.row_keys[min(first_row + lane_row() + 8 * i, op.rows - 1)];
  WarpTile<kRows, kRankTile> acc[kTiles];
  for (int k = warp * kWarpCols; k < op.size_k; k += kWarps * kWarpCols) {
    if (const int row = first_row + threadIdx.x % kWarp, ahead = k + kWarps * kWarpCols;
        row < op.rows && ahead < op.size_k)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(op.wide[row] + ahead));
    WideTile x[2];
    for (int m = 0; m < 2; ++m) x[m] = WideTile::load(op.wide, first_row + 16 * m, op.rows, k, op.size_k);
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      if (j >= count) break;
      const WideTile a = WideTile::load(op.lora_a, tiles[j].first, tiles[j].first + tiles[j].count, k, op.size_k);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int m = i / 2, half = i % 2, col = k + WideTile::col(half);
        const Pairs upper = op.masks.apply(x[m].at[half][0], tiles[j].key, row_keys[2 * m], col);
        const Pairs lower = op.masks.apply(x[m].at[half][1], tiles[j].key, row_keys[2 * m + 1], col);
        for (int n = 0; n < 2; ++n) mma<T>(acc[j].at[m][n], upper, lower, a.at[half][n]);
      }
    }
  }
#pragma unroll
  for (int j = 0; j < kTiles; ++j) {
    if (j >= count) break;
    if (j > 0) __syncthreads();
    acc[j].for_pairs([&](float even, float odd, int row, int col) {
      store_raw(&partials[warp][row + lane_row()][col + lane_col()], Floats<2>{even, odd});
    });
    __syncthreads();
    const int row = threadIdx.x / 8, rank = threadIdx.x % 8 * 2;
    Floats<2> sum{};
    for (int each = 0; each < kWarps; ++each) {
      for (int i = 0; i < 2; ++i) sum[i] += op.masks.scale * partials[each][row][rank + i];
    }
    if (first_row + row < op.rows && rank < tiles[j].count)
      store(op.thin[first_row + row] + tiles[j].first + rank, sum);
  }
}

/// wide = the sum over the tiles of D(thin · lora_a). A block takes 64 columns of a band of rows.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 2) masked_expand(const __grid_constant__ Masked<T> op, bool add) {
  if (!kIsCompiled<T>) return;
  // lora_a as B operands, [tile][half of the columns][half of the ranks][lane], so ordered that each lane's results
  // are eight adjacent columns.
  Pairs* operands = &shared_as<Pairs>();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, first_col = blockIdx.x * kWarpCols;
  pdl_wait();
  for (int j = warp; j < op.tile_count; j += kWarps) {
    const RankTile& tile = op.tiles[j];
    WideTile a = WideTile::load(op.lora_a, tile.first, tile.first + tile.count, first_col, op.size_k);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pairs& pairs = a.at[i / 2][i % 2];
      for (int each = 0; each < 4; ++each) pairs[each] = transposed(pairs[each]);
      operands[(4 * j + i) * kWarp + lane] = pairs;
    }
  }
  __syncthreads();
  const int end = min(op.rows, (blockIdx.y + 1) * kExpandBand);
  const auto load_keys = [&](int first_row) {
    const uint32_t* keys = op.masks.row_keys;
    return Pack<uint32_t, 2>{keys[min(first_row + lane_row(), end - 1)],
                             keys[min(first_row + lane_row() + 8, end - 1)]};
  };
  const int begin = blockIdx.y * kExpandBand + 16 * warp;
  Pack<uint32_t, 2> next_keys = load_keys(begin);
  Pairs ranks = load_ranks(op.thin, begin, end, op.tiles[0]);
  for (int first_row = begin; first_row < end; first_row += 16 * kWarps) {
    const Pack<uint32_t, 2> row_keys = next_keys;
    next_keys = load_keys(first_row + 16 * kWarps);
    WideTile sum = WideTile::load(op.wide, first_row, add ? end : 0, first_col, op.size_k);
    Floats<4> acc[2][4] = {};
    for (int j = 0; j < op.tile_count; ++j) {
      const Pairs own = ranks;
      const bool is_last = j + 1 == op.tile_count;
      ranks = load_ranks(op.thin, first_row + (is_last ? 16 * kWarps : 0), end, op.tiles[is_last ? 0 : j + 1]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Pairs low = operands[(4 * j + 2 * half) * kWarp + lane],
                    high = operands[(4 * j + 2 * half + 1) * kWarp + lane];
        for (int i = 0; i < 4; ++i) mma<T>(acc[half][i], own[0], own[1], own[2], own[3], low[i], high[i]);
      }
      if (!is_last && op.tiles[j + 1].key == op.tiles[j].key) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2, below = i % 2;
        const Pairs mask = op.masks.of(op.tiles[j].key, row_keys[below], first_col + WideTile::col(half));
#pragma unroll
        for (int each = 0; each < 4; ++each) {
          float* pair = &acc[half][each][2 * below];
          const uint32_t kept = pair_of<T>(op.masks.scale * pair[0], op.masks.scale * pair[1]) & mask[each];
          sum.at[half][below][each] = add_pairs<T>(sum.at[half][below][each], kept);
          pair[0] = pair[1] = 0;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + lane_row() + i / 2 * 8, col = first_col + WideTile::col(i % 2);
      if (row < end && col < op.size_k) store_pairs(op.wide[row] + col, sum.at[i % 2][i / 2]);
    }
  }
}

/// A tile of ranks, some columns of the wide matrix, and where the gradient of their weights goes.
struct GradientTile {
  RankTile ranks;
  int first_col, cols;
  float* gradient;
  int stride;  // A's is [ranks, cols], and B's [cols, ranks].
  float scale;
};

template <class T>
struct Gradients {
  Matrix<T> wide, thin, lora_b;
  Matrix<float> d_thin;
  int rows, band;
  Masks masks;
  GradientTile tiles[kMaxRankTiles];
};

/// A warp's 16 rows of both operands. Each warp has a ring of these to itself.
struct GradientStage {
  Tile<16, kWarpCols> wide;
  Tile<16, kRankTile> ranks;
};

ONEFIT_SHARED constexpr int stages_for(int capability) { return capability >= 80 ? 4 : 1; }

/// A block's share of d_thin += wide · lora_b.
template <class T>
class RankGradient {
 public:
  /// The ranks are so ordered that each lane's results are four adjacent ones.
  __device__ __forceinline__ void load(Matrix<T> lora_b, const GradientTile& tile, int first_col) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int col = first_col + i / 4 * 16 + i % 2 * 8 + lane_col();
      const int rank = lane_row() / 2 * 4 + i / 2 % 2 * 2 + lane_row() % 2;
      const T* from = lora_b[tile.first_col + col] + tile.ranks.first + rank;
      const bool is_real = col < tile.cols && rank < tile.ranks.count;
      b_[i / 4][i % 4] = is_real ? same_bits<uint32_t>(Pack<T, 2>{from[0], from[lora_b.stride]}) : 0;
    }
  }

  __device__ __forceinline__ void add(Matrix<float> d_thin, const GradientStage& stage, const RankTile& tile,
                                      int first_row, int rows) const {
    __shared__ alignas(1024) float both[2][kWarps][16][kRankTile];
    auto& partials = both[first_row / 16 % 2];
    WarpTile<16, kRankTile> product;
    product.add_gemm<T, kWarpCols>([&](int m, int k) { return stage.wide.load_a<Major::k>(m, k); },
                                   [this](int /*n*/, int k) { return b_[k / 16]; });
    const auto& acc = product.at[0];
    for (int i = 0; i < 4; i += 2) {
      store_raw(&partials[threadIdx.x / kWarp][lane_row() + 4 * i][2 * lane_col()],
                Floats<4>{acc[0][i], acc[0][i + 1], acc[1][i], acc[1][i + 1]});
    }
    __syncthreads();
    const int row = threadIdx.x / kRankTile, rank = threadIdx.x % kRankTile;
    float sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp][row][rank];
    if (first_row + row < rows && rank < tile.count) atomicAdd(d_thin[first_row + row] + tile.first + rank, sum);
  }

 private:
  Pairs b_[kWarpCols / 16];
};

/// The gradient of B with that of the ranks, or that of A through the masks. A block takes one tile of ranks, 512
/// columns and a band of rows.
template <class T, bool kOfB>
__global__ void __launch_bounds__(kWarps* kWarp, 2) lora_gradients(const __grid_constant__ Gradients<T> op) {
  if (!kIsCompiled<T>) return;
  const GradientTile& tile = op.tiles[blockIdx.x];
  const int block_col = blockIdx.y * kWarps * kWarpCols, first_col = block_col + threadIdx.x / kWarp * kWarpCols;
  const int begin = blockIdx.z * op.band, end = min(op.rows, begin + op.band);
  pdl_wait();
  if (block_col >= tile.cols) return;
  constexpr int kStages = stages_for(kCapability);
  GradientStage* ring = &shared_as<GradientStage>() + threadIdx.x / kWarp * kStages;
  // A lane copies, and masks, one chunk of every fourth row.
  const int lane = threadIdx.x % kWarp, chunk = lane % 8, col = first_col + 8 * chunk;
  const auto stage_of = [&](int row) -> GradientStage& { return ring[static_cast<unsigned>(row) / 16 % kStages]; };
  const auto fetch = [&](int row) {
    GradientStage& stage = stage_of(row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = lane / 8 + 4 * i;
      const bool is_real = row + own < end && col < tile.cols;
      copy_async(stage.wide.chunk(own, chunk), is_real ? op.wide[row + own] + tile.first_col + col : op.wide.data,
                 is_real);
    }
    const bool is_real = row + lane / 2 < end && lane % 2 * 8 < tile.ranks.count;
    copy_async(stage.ranks.chunk(lane / 2, lane % 2),
               is_real ? op.thin[row + lane / 2] + tile.ranks.first + lane % 2 * 8 : op.thin.data, is_real);
    commit_copies();
  };
  const auto load_key = [&](int row) { return kOfB ? 0 : op.masks.row_keys[min(row + lane % 16, end - 1)]; };
  for (int i = 0; i < kStages - 1; ++i) fetch(begin + 16 * i);
  uint32_t next_key = load_key(begin);
  RankGradient<T> of_ranks;
  if (kOfB) of_ranks.load(op.lora_b, tile, first_col);
  WarpTile<kRankTile, kWarpCols> of_weights;
#pragma unroll 1
  for (int row = begin; row < end; row += 16) {
    GradientStage& stage = stage_of(row);
    const uint32_t key = next_key;
    next_key = load_key(row + 16);
    __syncwarp();
    fetch(row + 16 * (kStages - 1));
    wait_for_groups<kStages - 1>();
#pragma unroll
    for (int i = 0; i < 4 && !kOfB; ++i) {
      Pairs& pairs = stage.wide.chunk(lane / 8 + 4 * i, chunk);
      pairs = op.masks.apply(pairs, tile.ranks.key, __shfl_sync(kFullMask, key, lane / 8 + 4 * i), col);
    }
    __syncwarp();
    of_weights.template add_gemm<T, 16>([&](int m, int k) { return stage.ranks.template load_a<Major::mn>(m, k); },
                                        [&](int n, int k) { return stage.wide.template load_b<Major::mn>(n, k); });
    if (kOfB) of_ranks.add(op.d_thin, stage, tile.ranks, row, end);
  }
  wait_for_copies();
  of_weights.for_each([&](float sum, int above, int before) {
    const int rank = above + lane_row(), own = first_col + before + lane_col();
    if (rank < tile.ranks.count && own < tile.cols)
      atomicAdd(tile.gradient + (kOfB ? own * tile.stride + rank : rank * tile.stride + own), tile.scale * sum);
  });
}

/// The bands are as many as fit the card at once.
template <class T, bool kOfB>
void launch_gradients(const Context& context, Gradients<T>& op, int tile_count) {
  unsigned most_strips = 0, strips = 0;
  for (int i = 0; i < tile_count; ++i) {
    const unsigned own = blocks_for(op.tiles[i].cols, kWarps * kWarpCols);
    most_strips = std::max(most_strips, own);
    strips += own;
  }
  const int64_t bands = std::max<int64_t>(1, 2 * context.target.processors / strips);
  op.band = narrow(std::max<int64_t>(64, round_up(ceil_div(op.rows, bands), 16)));
  launch(context, lora_gradients<T, kOfB>,
         {{static_cast<unsigned>(tile_count), most_strips, blocks_for(op.rows, op.band)},
          kWarps * kWarp,
          kWarps * stages_for(context.build.capability) * sizeof(GradientStage)},
         op);
}

template <class T>
void run_masked(const Context& context, const DropoutMatMul& op) {
  const Tensor& wide = op.form == Form::nt ? op.a : op.form == Form::tn ? op.b : op.out;
  const Masks masks{op.row_keys.row<uint32_t>(), dropout_threshold(op.rate) * 0x10001U, narrow(op.first_col),
                    1 / (1 - op.rate)};
  Masked<T> masked{wide, op.form == Form::nt ? op.out : op.a, op.b, narrow(wide.rows), narrow(wide.cols), 0, masks};
  int& count = masked.tile_count;
  for (int first = 0; const MaskedRanks& run : op.runs) {
    for (const int end = first + narrow(run.ranks); first < end; first += masked.tiles[count++].count)
      masked.tiles[count] = {first, std::min(kRankTile, end - first), derive_key(run.key, Stream::dropout)};
  }
  if (op.form == Form::nt) {
    const auto kernel = count == 1 ? masked_shrink<T, 1> : masked_shrink<T, 3>;
    return launch(context, kernel, {{blocks_for(count, 3), blocks_for(wide.rows, 32)}, kWarps * kWarp}, masked);
  }
  if (op.form == Form::nn) {
    const dim3 blocks(blocks_for(wide.cols, kWarpCols), blocks_for(wide.rows, kExpandBand));
    return launch(context, masked_expand<T>, {blocks, kWarps * kWarp, 4 * count * kWarp * sizeof(Pairs)}, masked,
                  op.add);
  }
  Gradients<T> gradients{wide, op.a, Tensor{}, Tensor{}, masked.rows, 0, masks};
  for (int i = 0; i < count; ++i) {
    const RankTile& ranks = masked.tiles[i];
    gradients.tiles[i] = {ranks, 0, masked.size_k, op.out.row<float>(ranks.first), narrow(op.out.stride), masks.scale};
  }
  launch_gradients<T, false>(context, gradients, count);
}

template <class T>
void expand_backward(const Context& context, const LoraExpandBackward& op) {
  Gradients<T> gradients{op.d_out, op.ranks, op.b, op.d_ranks, narrow(op.d_out.rows)};
  int count = 0;
  for (const auto& [d_b, first_output, first_rank, scale] : op.blocks) {
    for (int rank = 0; rank < d_b.cols; rank += kRankTile) {
      const RankTile ranks{narrow(first_rank + rank), std::min(kRankTile, narrow(d_b.cols - rank))};
      gradients.tiles[count++] = {
          ranks, narrow(first_output), narrow(d_b.rows), d_b.template row<float>() + rank, narrow(d_b.stride), scale};
    }
  }
  launch_gradients<T, true>(context, gradients, count);
}

}  // namespace

void run(const Context& context, const DropoutMatMul& op) {
  expect(can_fuse(context.target, op), "a GEMM with dropout that can be fused");
  with_16_bits(op.a.dtype, [&]<class T>() { run_masked<T>(context, op); });
}

void run(const Context& context, const LoraExpandBackward& op) {
  expect(can_fuse(context.target, op), "gradients of LoRA that can be fused");
  with_16_bits(op.d_out.dtype, [&]<class T>() { expand_backward<T>(context, op); });
}

}  // namespace onefit::cuda
