// The grouped GEMM of decoding, where an expert has a few rows and only its weights' bytes take time.
//
// A warp takes 32 rows of an expert's matrix, and all of K or a split of it. Its codes pass through a ring of stages in
// shared memory, each lane's on their own, and become the A operand of `mma`. Up to 16 input rows, which the block
// stages together, are the B operand. A lane holds adjacent columns: the order of k is free, as long as both operands
// follow it.
#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/moe/decoder.cuh"
#include "backends/cuda/moe/grouped.cuh"
#include "backends/cuda/tile.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWeightRows = 32;
constexpr int kPassRows = 16;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStages = kCapability >= 80 ? 3 : 2;

/// A piece is a lane's 16 bytes of a row of weights, and a slice is the pieces of four lanes. A chunk is eight numbers.
template <ExpertFormat kFormat>
constexpr int kPieceChunks = 4 / kCodeWords<kFormat>;

/// A slice of K for each split.
struct Stage {
  static constexpr int kInputChunks = 2 * kThreads;

  Pairs pieces[kWarps][4][kWarp];  // of rows g, g + 8, g + 16 and g + 24
  Pairs inputs[kInputChunks];      // [split][row][chunk], swizzled
};

/// The input rows for which each split has room in a stage.
ONEFIT_SHARED constexpr int staged_rows(int piece_chunks, int split_bits) {
  return Stage::kInputChunks / (4 * piece_chunks) >> split_bits;
}

template <class T>
struct Gemv : GroupedArguments<T> {
  GluFormula glu;  // It has no width if there is no activation.
  int split_bits;
  bool order_is_ready;

  __device__ int splits() const { return 1 << split_bits; }
  __device__ int own_split() const { return threadIdx.x / kWarp & (splits() - 1); }
  __device__ bool gated() const { return glu.width > 0; }

  /// A gated tile has 16 gates, and then their ups.
  __device__ int weight_row(int tile, int i) const {
    if (!gated()) return min(tile * kWeightRows + i, this->size_n - 1);
    const int col = min(tile * (kWeightRows / 2) + i % (kWeightRows / 2), glu.width - 1);
    return i < kWeightRows / 2 ? glu.gate_col(col) : glu.up_col(col);
  }
};

using Partials = float[kWarps][kPassRows][kWeightRows + 4];

union Memory {
  Stage stages[kStages];
  Partials partials;
};

/// As `copy_async`, but the L2 cache also fetches what the next slices will want.
__device__ __forceinline__ void copy_ahead(Pairs& to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(&to)), "l"(from) : "memory");
#else
  to = stream_pairs(from);
#endif
}

/// MXFP4 in a third fewer integer instructions than `ExpertDecoder` takes, which here bound the speed. A code's bits
/// are put at the ends of a bf16 number's exponent, where they are 2^126 too small. The scale makes up for 2^62 of
/// that, so that it cannot overflow, and the sums for the rest. Pairs are of columns i and i + 4.
struct RawMxfp4 {
  static constexpr float kGain = 0x1p64F;

  __device__ __forceinline__ static Pairs decode(uint32_t word, uint32_t scale) {
    const auto factor = same_bits<__nv_bfloat162>(scale + 62 * 0x00800080U);
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = word >> i / 2 * 8 & 0x000F000FU << i % 2 * 4;
      pairs[i] =
          same_bits<uint32_t>(__hmul2(same_bits<__nv_bfloat162>(codes * (0x1040U >> i % 2 * 4) & 0x81C081C0U), factor));
    }
    return pairs;
  }

  __device__ __forceinline__ static Pairs reordered(const Pairs& x) {
    return {__byte_perm(x[0], x[2], 0x5410), __byte_perm(x[0], x[2], 0x7632), __byte_perm(x[1], x[3], 0x5410),
            __byte_perm(x[1], x[3], 0x7632)};
  }
};

template <class T, ExpertFormat kFormat>
class WarpGemv {
 public:
  /// Starts to read the weights, which needs no `pdl_wait`.
  __device__ __forceinline__ WarpGemv(const Gemv<T>& op, int expert, int tile, Memory& memory)
      : op_(op), decoder_(op.b, kFormat), expert_(op.b.find(expert)), memory_(memory) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = op.weight_row(tile, g_ + 8 * i);
      rows_[i] = row * (op.size_k / kPieceK);
      blocks_[i] = first_block(row);
    }
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch_weights(stage, stage * step_k_);
    fetch_scales(0);
    if constexpr (kFormat != ExpertFormat::dense) prefetch_scales(op.weight_row(tile, threadIdx.x % kWarp));
  }

  /// By the whole block, for up to 8 * `kTiles` input rows. It leaves each warp's sums in `partials`.
  template <int kTiles>
  __device__ __forceinline__ void run(const RowTile& rows) {
    find_inputs(rows);
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch_inputs(stage, stage * step_k_);
    Floats<4> acc[2][kTiles] = {};
    int stage = 0, spent = kStages - 1;
#pragma unroll 1
    for (int first = 0; first < op_.size_k; first += step_k_) {
      wait_for_groups<kStages - 2>();
      __syncthreads();
      fetch_weights(spent, first + (kStages - 1) * step_k_);
      fetch_inputs(spent, first + (kStages - 1) * step_k_);
      if (first + split_k_ < op_.size_k) multiply(acc, memory_.stages[stage], first);
      spent = stage;
      stage = stage + 1 < kStages ? stage + 1 : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) {
      memory_.partials[warp_][i / 8 * 8 + 2 * t_ + i % 2][g_ + i % 8 / 2 * 8] =
          acc[i % 8 / 4][i / 8][i % 4] * (kIsRaw ? RawMxfp4::kGain : 1);
    }
    __syncthreads();
  }

 private:
  static constexpr int kWords = kCodeWords<kFormat>, kChunks = kPieceChunks<kFormat>;
  static constexpr int kPieceK = 8 * kChunks, kSliceK = 4 * kPieceK;
  static constexpr bool kIsRaw = kFormat == ExpertFormat::mxfp4 && std::is_same_v<T, Bf16>;

  __device__ __forceinline__ static unsigned swizzled(unsigned chunk) { return chunk ^ chunk / 8 % kChunks; }

  /// In the step that starts at `first`. Past K a lane reads the last piece again, which then meets zeros.
  __device__ __forceinline__ unsigned own_col(int first) const {
    return min(first + split_k_ + t_ * kPieceK, op_.size_k - kPieceK);
  }

  __device__ __forceinline__ int first_block(int row) const {
    return kFormat == ExpertFormat::bnb4 ? op_.b.blocks_of(row).skipped : op_.b.blocks_of(row).first;
  }

  /// The shift keeps the sum out of the multiplication: of several `mad.hi` that differ only in their addends, ptxas
  /// 13.0 may drop one.
  __device__ __forceinline__ int block(int first, int col) const {
    if constexpr (kFormat == ExpertFormat::bnb4) return decoder_.block({0, first}, col);
    return first + (decoder_.block({0, 0}, 2 * col) >> 1);
  }

  /// Scales are read only one step ahead, so they must come from the L2 cache.
  __device__ __forceinline__ void prefetch_scales(int row) const {
    constexpr int kSector = 32;
    const int size = op_.b.has_byte_scales ? 1 : 4, first = first_block(row);
    const int last = block(first, op_.size_k - 1) * size;
#pragma unroll 1
    for (int byte = block(first, 0) * size; byte < last + kSector; byte += kSector)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(expert_.scales + min(byte, last)));
  }

  __device__ __forceinline__ void fetch_scales(int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scales_[i] = decoder_.template stored_scale<kFormat>(expert_, block(blocks_[i], own_col(first)));
  }

  __device__ __forceinline__ void fetch_weights(int stage, int first) const {
    if (first + split_k_ >= op_.size_k) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      copy_ahead(memory_.stages[stage].pieces[warp_][i][threadIdx.x % kWarp],
                 reinterpret_cast<const Pairs*>(expert_.values) + (rows_[i] + own_col(first) / kPieceK));
    }
  }

  /// Rows that the pass lacks are never written, and their sums never read.
  __device__ __forceinline__ void find_inputs(const RowTile& rows) {
    const int room = staged_rows(kChunks, op_.split_bits);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int chunk = threadIdx.x + i * kThreads, place = chunk / (4 * kChunks), row = place & (room - 1);
      inputs_[i] = row < rows.rows() ? op_.a.find(op_.order, rows.begin + row) : nullptr;
      input_cols_[i] = (place >> (__ffs(room) - 1)) * kSliceK + chunk % (4 * kChunks) * 8;
    }
  }

  /// Ends the stage's group of copies.
  __device__ __forceinline__ void fetch_inputs(int stage, int first) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = first + input_cols_[i];
      if (inputs_[i] == nullptr || first >= op_.size_k) continue;
      copy_async(memory_.stages[stage].inputs[swizzled(threadIdx.x + i * kThreads)],
                 inputs_[i] + min(col, op_.size_k - 8), col < op_.size_k);
    }
    commit_copies();
  }

  template <int kTiles>
  __device__ __forceinline__ void multiply(Floats<4> (&acc)[2][kTiles], const Stage& stage, int first) {
    typename ExpertDecoder<T>::Scale scales[4];
    Pairs pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = decoder_.template scale<kFormat>(scales_[i], expert_, block(blocks_[i], own_col(first)));
      pieces[i] = stage.pieces[warp_][i][threadIdx.x % kWarp];
    }
    fetch_scales(first + step_k_);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Pairs x[kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        x[n] = stage.inputs[swizzled(own_input_ + chunk) + n * kWarp * kChunks];
        if (kIsRaw) x[n] = RawMxfp4::reordered(x[n]);
      }
      const auto weights = [&](int i) {
        const uint32_t* words = &pieces[i][chunk * kWords];
        return kIsRaw ? RawMxfp4::decode(*words, scales[i].factor)
                      : decoder_.template decode<kFormat>(words, scales[i]);
      };
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const Pairs upper = weights(2 * m), lower = weights(2 * m + 1);
#pragma unroll
        for (int n = 0; n < kTiles; ++n) mma<T>(acc[m][n], upper, lower, x[n]);
      }
    }
  }

  const Gemv<T>& op_;
  const ExpertDecoder<T> decoder_;
  const ExpertBytes expert_;
  Memory& memory_;
  const int warp_ = threadIdx.x / kWarp, g_ = threadIdx.x % kWarp / 4, t_ = threadIdx.x % 4;
  const int step_k_ = kSliceK << op_.split_bits, split_k_ = kSliceK * op_.own_split();
  const unsigned own_input_ =
      (op_.own_split() * (Stage::kInputChunks >> op_.split_bits) + threadIdx.x % kWarp * kChunks) % Stage::kInputChunks;
  unsigned rows_[4];  // Rows g, g + 8, g + 16 and g + 24, in pieces.
  int blocks_[4];
  uint32_t scales_[4];
  const T* inputs_[2];  // The rows of the chunks that this thread stages.
  int input_cols_[2];
};

/// Adds up the splits of the warp's tile. Its warps take input rows in turn, and a lane has one weight row.
template <class T>
__device__ __forceinline__ void finish(const Gemv<T>& op, const RowTile& rows, int tile, float bias,
                                       const Partials& partials) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, split = op.own_split();
  const int n = op.weight_row(tile, lane);
  const int col = op.gated() ? tile * (kWeightRows / 2) + lane : tile * kWeightRows + lane;
  for (int i = split; i < rows.rows(); i += op.splits()) {
    const int row = rows.begin + i;
    const float weight = op.gated() ? op.order.weight(row) : 1;
    float value = bias;
#pragma unroll 1
    for (int other = 0; other < op.splits(); ++other) value += partials[warp - split + other][i][lane];
#pragma unroll 2
    for (int first = 0; first < op.rank; first += 8) {
      const Floats<8> ranks = load<8>(op.ranks[row] + first);
#pragma unroll
      for (int r = 0; r < 8; ++r) value += ranks[r] * static_cast<float>(op.lora[rows.expert * op.rank + first + r][n]);
    }
    if (op.gated())
      value = weight * op.glu.value(value, __shfl_down_sync(kFullMask, value, kWeightRows / 2), Sigmoid{});
    if (op.gated() ? lane < kWeightRows / 2 && col < op.glu.width : col < op.size_n) op.out[row][col] = value;
  }
}

template <class T, ExpertFormat kFormat>
__global__ void __launch_bounds__(kThreads, 4) grouped_gemv(const __grid_constant__ Gemv<T> op) {
  if (!kIsCompiled<T>) return;
  __shared__ Memory memory;
  const int group = blockIdx.y, warp = threadIdx.x / kWarp, tile = (blockIdx.x * kWarps + warp) >> op.split_bits;
  if (!op.order_is_ready) pdl_wait();
  const Permutation& order = op.order;
  const RowTile all = order.offsets == nullptr ? RowTile{order.expert_of(group), group, group + 1}
                                               : RowTile{group, order.offsets[group], order.offsets[group + 1]};
  if (all.expert < 0 || all.rows() == 0) return pdl_wait();
  const int pass_rows = min(staged_rows(kPieceChunks<kFormat>, op.split_bits), int{kPassRows});
  for (int first = all.begin; first < all.end; first += pass_rows) {
    const RowTile rows{all.expert, first, min(first + pass_rows, all.end)};
    if (first > all.begin) __syncthreads();
    WarpGemv<T, kFormat> gemv(op, all.expert, tile, memory);
    if (first == all.begin) pdl_wait();
    const T bias = op.bias ? op.bias[all.expert][op.weight_row(tile, threadIdx.x % kWarp)] : T{};
    rows.rows() <= 8 ? gemv.template run<1>(rows) : gemv.template run<2>(rows);
    finish(op, rows, tile, bias, memory.partials);
  }
}

/// For 16-bit weights, enough warps for several waves, so that the last one's idle SMs matter little. Codes are bound
/// by instructions, to which each warp's start adds, so they get only enough to fill the card. No split costs a further
/// pass.
int split_bits_for(const Target& target, const Permutation& order, int64_t tiles, int piece_chunks) {
  const int64_t wanted = (piece_chunks == 1 ? 64 : 10) * int64_t{target.processors},
                warps = tiles * std::min(order.count, order.experts);
  const int most_rows = order.offsets == nullptr ? 1 : std::min(order.count / order.top_k, kPassRows);
  int bits = warps >= wanted ? 0 : 2 * warps >= wanted ? 1 : 2;
  while (staged_rows(piece_chunks, bits) < most_rows) --bits;
  return bits;
}

}  // namespace

void run_gemv(const Context& context, const GroupedGemm& op, const GroupedGlu* epilogue) {
  const Permutation& order = op.order;
  const int64_t tiles = ceil_div(op.n(), kWeightRows);
  const unsigned groups = order.offsets == nullptr ? order.count : order.experts;
  with_16_bits(op.a.tensor.dtype, [&]<class T>() {
    const auto start = [&]<ExpertFormat kFormat>() {
      const int split_bits = split_bits_for(context.target, order, tiles, kPieceChunks<kFormat>);
      Gemv<T> gemv{GroupedArguments<T>(op), epilogue != nullptr ? epilogue->formula : GluFormula{}, split_bits,
                   op.order_is_ready};
      if (epilogue != nullptr) gemv.out = epilogue->hidden;
      launch(context, grouped_gemv<T, kFormat>, {{blocks_for(tiles << split_bits, kWarps), groups}, kThreads}, gemv);
    };
    if (op.b.format == ExpertFormat::dense) return start.template operator()<ExpertFormat::dense>();
    with_quantized_format(op.b.format, start);
  });
}

}  // namespace onefit::cuda
