// The grouped GEMM of decoding, where an expert has a few rows and only its weights' bytes take time.
//
// A warp takes 32 rows of an expert's matrix, and all of K or a split of it. Codes go from global memory into a ring of
// registers, and from there into the A operand of `mma`; up to 16 input rows are its B operand. A lane holds adjacent
// columns: the order of k is free, as long as both operands follow it.
#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/moe/decoder.cuh"
#include "backends/cuda/moe/grouped.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWeightRows = 32;
constexpr int kPassRows = 16;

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

/// As `stream_pairs`, but the L2 cache also fetches what the next loads will want.
__device__ __forceinline__ Pairs stream_ahead(const void* from) {
#if __CUDA_ARCH__ >= 800
  Pairs pairs;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "l"(from));
  return pairs;
#else
  return stream_pairs(from);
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
  __device__ __forceinline__ WarpGemv(const Gemv<T>& op, int expert, int tile, int split)
      : op_(op), decoder_(op.b, kFormat), expert_(op.b.find(expert)) {
    const int slices = (op.size_k + kSliceK - 1) / kSliceK;
    begin_ = (slices * split >> op.split_bits) * kSliceK;
    end_ = (slices * (split + 1) >> op.split_bits) * kSliceK;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = op.weight_row(tile, g_ + 8 * i);
      rows_[i] = row * (op.size_k / kPieceK);
      blocks_[i] = kFormat == ExpertFormat::bnb4 ? op.b.blocks_of(row).skipped : op.b.blocks_of(row).first;
    }
  }

  __device__ __forceinline__ void start() {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) fetch(slot, begin_ + slot * kSliceK);
  }

  /// For 8 * `kTiles` input rows. A warp's loads return in order, so inputs are asked for ahead of later weights.
  template <int kTiles>
  __device__ __forceinline__ void run(const RowTile& rows, Partials& partials) {
    const T* inputs[kTiles];
#pragma unroll
    for (int n = 0; n < kTiles; ++n)
      inputs[n] = g_ + 8 * n < rows.rows() ? op_.a.find(op_.order, rows.begin + g_ + 8 * n) + t_ * kPieceK : nullptr;
    Pairs x[kInputDepth][kChunks][kTiles];
    const auto fetch_inputs = [&](int slot, int k) {
      const bool is_inside = k < end_ && k + t_ * kPieceK < op_.size_k;
#pragma unroll
      for (int i = 0; i < kChunks * kTiles; ++i) {
        const T* from = inputs[i % kTiles];
        x[slot][i / kTiles][i % kTiles] = load_pairs_if(is_inside && from != nullptr, from + k + i / kTiles * 8);
      }
    };
#pragma unroll
    for (int slot = 0; slot < kInputDepth; ++slot) fetch_inputs(slot, begin_ + slot * kSliceK);
    Floats<4> acc[2][kTiles] = {};
    for (int first = begin_; first < end_; first += kDepth * kSliceK) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        const int k = first + slot * kSliceK;
        if (k >= end_) break;
        multiply(acc, slot, x[slot % kInputDepth], k);
        fetch_inputs(slot % kInputDepth, k + kInputDepth * kSliceK);
        fetch(slot, k + kDepth * kSliceK);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) {
      partials[threadIdx.x / kWarp][i / 8 * 8 + 2 * t_ + i % 2][g_ + i % 8 / 2 * 8] =
          acc[i % 8 / 4][i / 8][i % 4] * (kIsRaw ? RawMxfp4::kGain : 1);
    }
  }

 private:
  /// A piece is a lane's 16 bytes of a row, and a slice is the pieces of four lanes.
  static constexpr int kWords = kCodeWords<kFormat>, kChunks = 4 / kWords, kPieceK = 8 * kChunks, kSliceK = 4 * kPieceK;
  static constexpr int kDepth = kWords == 1 ? 2 : 3, kInputDepth = kFormat == ExpertFormat::dense ? kDepth : 1;
  static constexpr bool kIsRaw = kFormat == ExpertFormat::mxfp4 && std::is_same_v<T, Bf16>;

  /// Past K a lane reads the last piece again, which then meets zeros.
  __device__ __forceinline__ unsigned own_col(int k) const { return min(k + t_ * kPieceK, op_.size_k - kPieceK); }

  /// The shift keeps the sum out of the multiplication: of several `mad.hi` that differ only in their addends, ptxas
  /// 13.0 may drop one.
  __device__ __forceinline__ int block(int i, int col) const {
    if constexpr (kFormat == ExpertFormat::bnb4) return decoder_.block({0, blocks_[i]}, col);
    return blocks_[i] + (decoder_.block({0, 0}, 2 * col) >> 1);
  }

  __device__ __forceinline__ void fetch(int slot, int k) {
    if (k >= end_) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pieces_[slot][i] =
          stream_ahead(reinterpret_cast<const Pairs*>(expert_.values) + (rows_[i] + own_col(k) / kPieceK));
      scales_[slot][i] = decoder_.template stored_scale<kFormat>(expert_, block(i, own_col(k)));
    }
  }

  template <int kTiles>
  __device__ __forceinline__ void multiply(Floats<4> (&acc)[2][kTiles], int slot, Pairs (&x)[kChunks][kTiles], int k) {
    typename ExpertDecoder<T>::Scale scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scales[i] = decoder_.template scale<kFormat>(scales_[slot][i], expert_, block(i, own_col(k)));
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto weights = [&](int i) {
        const uint32_t* words = &pieces_[slot][i][chunk * kWords];
        return kIsRaw ? RawMxfp4::decode(*words, scales[i].factor)
                      : decoder_.template decode<kFormat>(words, scales[i]);
      };
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const Pairs upper = weights(2 * m), lower = weights(2 * m + 1);
#pragma unroll
        for (int n = 0; n < kTiles; ++n)
          mma<T>(acc[m][n], upper, lower, kIsRaw ? RawMxfp4::reordered(x[chunk][n]) : x[chunk][n]);
      }
    }
  }

  const Gemv<T>& op_;
  const ExpertDecoder<T> decoder_;
  const ExpertBytes expert_;
  const int g_ = threadIdx.x % kWarp / 4, t_ = threadIdx.x % 4;
  int begin_, end_;
  unsigned rows_[4];  // Rows g, g + 8, g + 16 and g + 24, in pieces.
  int blocks_[4];
  Pairs pieces_[kDepth][4];
  uint32_t scales_[kDepth][4];
};

/// Adds up the splits of the warp's tile. Its warps take input rows in turn, and a lane has one weight row.
template <class T>
__device__ __forceinline__ void finish(const Gemv<T>& op, const RowTile& rows, int tile, const Partials& partials) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, split = op.own_split();
  const int n = op.weight_row(tile, lane);
  const int col = op.gated() ? tile * (kWeightRows / 2) + lane : tile * kWeightRows + lane;
  const float bias = op.bias ? static_cast<float>(op.bias[rows.expert][n]) : 0;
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
__global__ void __launch_bounds__(kWarps* kWarp, kFormat == ExpertFormat::dense ? 4 : 3)
    grouped_gemv(const __grid_constant__ Gemv<T> op) {
  if (!kIsCompiled<T>) return;
  __shared__ Partials partials;
  const int group = blockIdx.y, warp = threadIdx.x / kWarp, tile = (blockIdx.x * kWarps + warp) >> op.split_bits;
  if (!op.order_is_ready) pdl_wait();
  const Permutation& order = op.order;
  const RowTile all = order.offsets == nullptr ? RowTile{order.expert_of(group), group, group + 1}
                                               : RowTile{group, order.offsets[group], order.offsets[group + 1]};
  if (all.expert < 0 || all.rows() == 0) return pdl_wait();
  for (int first = all.begin; first < all.end; first += kPassRows) {
    const RowTile rows{all.expert, first, min(first + kPassRows, all.end)};
    WarpGemv<T, kFormat> gemv(op, all.expert, tile, op.own_split());
    gemv.start();
    first == all.begin ? pdl_wait() : __syncthreads();
    rows.rows() <= 8 ? gemv.template run<1>(rows, partials) : gemv.template run<2>(rows, partials);
    __syncthreads();
    finish(op, rows, tile, partials);
  }
}

}  // namespace

void run_gemv(const Context& context, const GroupedGemm& op, const GroupedGlu* epilogue) {
  const Permutation& order = op.order;
  const int64_t tiles = ceil_div(op.n(), kWeightRows);
  // Enough warps for several waves, so that the last one's idle SMs matter little.
  const int64_t wanted = 64 * int64_t{context.target.processors}, warps = tiles * std::min(order.count, order.experts);
  const int split_bits = warps >= wanted ? 0 : 2 * warps >= wanted ? 1 : 2;
  const unsigned groups = order.offsets == nullptr ? order.count : order.experts;
  const Grid grid{{blocks_for(tiles << split_bits, kWarps), groups}, kWarps * kWarp};
  with_16_bits(op.a.tensor.dtype, [&]<class T>() {
    Gemv<T> gemv{GroupedArguments<T>(op), epilogue != nullptr ? epilogue->formula : GluFormula{}, split_bits,
                 op.order_is_ready};
    if (epilogue != nullptr) gemv.out = epilogue->hidden;
    const auto start = [&]<ExpertFormat kFormat>() { launch(context, grouped_gemv<T, kFormat>, grid, gemv); };
    if (op.b.format == ExpertFormat::dense) return start.template operator()<ExpertFormat::dense>();
    with_quantized_format(op.b.format, start);
  });
}

}  // namespace onefit::cuda
