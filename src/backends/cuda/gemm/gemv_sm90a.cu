// A whole linear module for up to eight decoding rows, on Hopper.
//
// Each SM has one block, and each block an equal share of the outputs. A producer thread streams their weights through
// a ring in shared memory by TMA. It starts while the kernels before this one run, so the memory stays busy between
// them. Eight warps split each stage's K, and use `mma` with the weights as its A operand. A norm's gain is applied to
// the inputs, and its divisor to the result. A small module takes as long as its instructions after `pdl_wait`, so
// addresses are worked out before that.
//
// LoRA's x · lora_aᵀ is the same work, for the first few blocks. The others need it only in their epilogue. Blocks
// start in order, so those that wait for it never keep it from running.
#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/gemm/gemm.h"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 8;  // beside the producer's
constexpr int kThreads = kWarps * kWarp;
constexpr int kStepK = kWarps * kPanelCols;
constexpr int kLineBytes = kPanelCols * sizeof(Bf16);  // a warp's part of a row, in one step
constexpr int kTile = 16;                              // the most rows of weights in a stage
constexpr int kBandTiles = 4;                          // share one pass over the inputs
constexpr int kMaxStages = 16;

/// For a kernel that takes up to so many input rows: the steps of them that it holds,
ONEFIT_SHARED constexpr int input_depth(int rows) { return 24 / rows; }

/// the tiles that its threads finish at once, with one result each,
ONEFIT_SHARED constexpr int pass_tiles(int rows) { return kThreads / kTile / rows; }

/// and the floats that it keeps for an input row: each warp's sums and its sum of squares, padded against conflicts.
ONEFIT_SHARED constexpr int partial_floats(int rows) { return kWarps * (pass_tiles(rows) * kTile + 1) + 12; }

/// What some blocks compute: the module, or LoRA's ranks.
struct Gemv {
  CUtensorMap weight;  // A box is [warp][row of the tile][64 columns].
  Matrix<Bf16> out, addend, lora_b;
  const Bf16* bias;
  int cols, first_block;
  int tiles, tile_cols;  // Of a block. A gated tile has a box of the gate, and the same box of up.
  bool gated;

  ONEFIT_SHARED int box_bytes() const { return tile_cols * kWarps * kLineBytes; }
  ONEFIT_SHARED int stage_bytes() const { return (gated ? 2 : 1) * box_bytes(); }
  int end_block() const { return first_block + narrow(ceil_div(cols, tiles * tile_cols)); }
  __device__ int first_col() const { return (static_cast<int>(blockIdx.x) - first_block) * tiles * tile_cols; }
};

struct Barriers {
  Mbarrier is_full[kMaxStages], is_empty[kMaxStages];
};

/// Shared memory has the barriers, each warp's inputs, the partial sums, and the stages.
struct SharedLayout {
  int input_pitch;  // from one row to the next, each with all its steps. The gain is the last.
  int partials_offset, stages_offset, stages, stage_bytes, bytes;
};

struct Linear {
  Gemv shrink, module;
  Matrix<Bf16> in;
  const Bf16* gain;
  const int32_t* slots;
  unsigned* arrivals;  // With LoRA each busy block adds one, which the last takes back to zero.
  int busy_blocks, rows, size_k, steps, slot_ranks;
  float inverse_k, epsilon;
  bool adds_one;  // to the gain
  Activation function;
  SharedLayout layout;
};

__device__ __forceinline__ void produce(const Linear& op, const Gemv& own) {
  Barriers& barriers = shared_as<Barriers>();
  int stage = 0, phase = 0;
  for (int band = 0; band < own.tiles; band += kBandTiles) {
    for (int step = 0; step < op.steps; ++step) {
#pragma unroll 1
      for (int tile = band; tile < min(band + kBandTiles, own.tiles); ++tile) {
        const uint32_t to = shared_address(&barriers) + op.layout.stages_offset + stage * op.layout.stage_bytes;
        const auto load_box = [&](int offset, int row) {
          asm volatile(
              "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
              "{%2, %3, %4}], [%5], %6;" ::"r"(to + offset),
              "l"(&own.weight), "r"(0), "r"(row + own.first_col() + tile * own.tile_cols), "r"(step * kWarps),
              "r"(barriers.is_full[stage].address()), "l"(evict_first())
              : "memory");
        };
        barriers.is_empty[stage].wait(phase - 1);
        barriers.is_full[stage].arrive_expect_tx(own.stage_bytes());
        load_box(0, 0);
        if (own.gated) load_box(own.box_bytes(), own.cols);
        if (++stage == op.layout.stages) stage = 0, ++phase;
      }
    }
  }
}

/// A warp's 64 columns of the input rows, as B operands.
using Inputs = std::array<Pairs, 2>;

/// Brings a warp its columns of the inputs and of the gain, step by step, once for each band. If all steps fit its
/// ring, they stay there.
template <int kRows>
class InputRing {
 public:
  __device__ InputRing(const Linear& op, int bands)
      : op_(op), to_fetch_(op.steps > kDepth ? bands * op.steps - kDepth : 0) {
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, own_k = warp * kPanelCols + lane % 8 * 8;
    const auto line = [&, first = warp * (op.rows + (op.gain != nullptr))](int row, int chunk) -> uint32_t {
      return shared_address(&shared_as<Barriers>() + 1) + (first + row) * op.layout.input_pitch + chunk * sizeof(Pairs);
    };
    steps_ = (op.size_k - warp * kPanelCols + kStepK - 1) / kStepK;
    rows_ = {op.in[lane / 8] + own_k, line(lane / 8, lane % 8), lane / 8 < op.rows ? steps_ : 0};
    gain_ = {op.gain + own_k, line(op.rows, lane % 8), op.gain != nullptr && lane < 8 ? steps_ : 0};
    read_rows_ = line(min(lane % 8, op.rows - 1), lane / 8);
    read_gain_ = line(op.rows, lane / 8);
  }

  __device__ __forceinline__ void start() const {
#pragma unroll
    for (int step = 0; step < kDepth; ++step) fetch(step * kLineBytes, step), commit_copies();
  }

  /// With the gain, and zeros past K. `squares` gets their sums of squares on its diagonal. The last row stands in for
  /// missing ones.
  __device__ __forceinline__ Inputs take(int step, Floats<4>& squares) {
    wait_for_groups<kDepth - 1>();
    __syncwarp();
    Inputs inputs{};
    if (step < steps_) {
      inputs = read(read_rows_);
      if (op_.gain != nullptr) apply_gain(inputs, squares);
    }
    if (--to_fetch_ >= 0) {
      __syncwarp();
      fetch(slot_, step + kDepth - (step + kDepth < op_.steps ? 0 : op_.steps));
    }
    commit_copies();
    if ((slot_ += kLineBytes) + sizeof(Pairs) == op_.layout.input_pitch) slot_ = 0;
    return inputs;
  }

 private:
  static constexpr int kDepth = input_depth(kRows);

  /// A lane's 16 bytes of each of so many steps.
  struct LaneCopy {
    const Bf16* from;
    uint32_t to;
    int steps;

    __device__ void start(int step, int from_offset, int to_offset) const {
      if (step >= steps) return;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + to_offset), "l"(from + from_offset)
                   : "memory");
    }
  };

  __device__ __forceinline__ void fetch(int slot, int step) const {
#pragma unroll
    for (int above = 0; above < kRows; above += 4) {
      if (above == 0 || above + threadIdx.x % kWarp / 8 < op_.rows)
        rows_.start(step, above * static_cast<int>(op_.in.stride) + step * kStepK,
                    above * op_.layout.input_pitch + slot);
    }
    gain_.start(step, step * kStepK, slot);
  }

  __device__ __forceinline__ Inputs read(uint32_t line) const {
    return {ldmatrix(line + slot_), ldmatrix(line + slot_ + kLineBytes / 2)};
  }

  __device__ __forceinline__ void apply_gain(Inputs& inputs, Floats<4>& squares) const {
    const Inputs gain = read(read_gain_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pairs& x = inputs[half];
      mma(squares, x, Pairs{}, x);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = same_bits<uint32_t>(__hfma2(same_bits<__nv_bfloat162>(x[i]), same_bits<__nv_bfloat162>(gain[half][i]),
                                           same_bits<__nv_bfloat162>(op_.adds_one ? x[i] : 0U)));
      }
    }
  }

  const Linear& op_;
  int to_fetch_, steps_, slot_ = 0;
  LaneCopy rows_, gain_;
  uint32_t read_rows_, read_gain_;
};

template <int kRows>
class Consumer {
 public:
  __device__ Consumer(const Linear& op, const Gemv& own) : op_(op), own_(own) {}

  __device__ __forceinline__ void run() {
    InputRing<kRows> ring(op_, (own_.tiles + kBandTiles - 1) / kBandTiles);
    prefetch_parameters();
    pdl_wait();
    ring.start();
    if (op_.slots != nullptr && is_own(0)) first_rank_ = op_.slots[own_row_] * op_.slot_ranks;
    Addends addends = load_addends(0);
#pragma unroll 1
    for (int band = 0; band < own_.tiles; band += kBandTiles) {
      const int tiles = min(kBandTiles, own_.tiles - band);
      Sums sums{};
#pragma unroll 1
      for (int step = 0; step < op_.steps; ++step) {
        const Inputs inputs = ring.take(step, sums.squares);
#pragma unroll
        for (int tile = 0; tile < kBandTiles && tile < tiles; ++tile) multiply(sums.tiles[tile], inputs);
      }
      if (band == 0 && own_.lora_b && threadIdx.x == 0) wait_for_ranks();
#pragma unroll 1
      for (int first = band; first < band + tiles; first += kPassTiles) {
        if (first > 0) sync_consumers();
        put_partials(sums);
        sync_consumers();
        finish(first, addends);
        if (first + kPassTiles < own_.tiles) addends = load_addends(first + kPassTiles);
        if (kPassTiles == kBandTiles) break;  // which tells the compiler that the sums' registers are free
      }
    }
    if (!makes_ranks()) return;
    sync_consumers();
    if (threadIdx.x == 0) __threadfence(), arrive();
  }

 private:
  static constexpr int kPassTiles = pass_tiles(kRows), kPassRows = kPassTiles * kTile;

  struct Sums {
    Floats<4> tiles[kBandTiles], squares;
  };

  /// As they lie in memory, so that the loads stay in flight.
  struct Addends {
    Bf16 residual, bias;
  };

  __device__ static void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }
  __device__ bool makes_ranks() const { return blockIdx.x < op_.module.first_block; }
  __device__ void arrive() const { atomicInc(op_.arrivals, op_.busy_blocks - 1); }

  // In the pass that starts at tile `first`, a thread has one output of one input row.
  __device__ int own_col(int first) const { return first_own_col_ + first * own_.tile_cols; }
  __device__ int own_weight_row(int first) const { return own_col(first) + (is_up_ ? own_.cols : 0); }
  __device__ bool is_own(int first) const { return own_col(first) < own_end_; }
  __device__ Bf16& own_element(Matrix<Bf16> matrix, int first) const {
    return matrix.data[own_row_ * static_cast<int>(matrix.stride) + own_col(first)];
  }

  __device__ __forceinline__ void prefetch_parameters() const {
    if (op_.gain != nullptr && blockIdx.x == 0 && threadIdx.x == 0) prefetch_l2(op_.gain, op_.size_k * sizeof(Bf16));
#pragma unroll 1
    for (int first = 0; own_row_ == 0 && is_own(first) && (own_.bias != nullptr || own_.lora_b); first += kPassTiles) {
      if (own_.bias != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(own_.bias + own_weight_row(first)));
#pragma unroll 1
      for (int rank = 0; own_.lora_b && rank < op_.shrink.cols; rank += 16)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(own_.lora_b[own_weight_row(first)] + rank));
    }
  }

  /// The offset in a stage that a lane gives to `ldmatrix`. A box's last row stands in for those that it lacks.
  __device__ uint32_t weight_offset() const {
    const int box = is_up_ ? kWarps : 0;
    const int line = (box + threadIdx.x / kWarp) * own_.tile_cols + min(place_in_box_, own_.tile_cols - 1);
    return line * kLineBytes + (threadIdx.x % kWarp / kTile ^ line % 8) * sizeof(Pairs);
  }

  /// With the next stage.
  __device__ __forceinline__ void multiply(Floats<4>& acc, const Inputs& inputs) {
    const uint32_t first = weights_ + stage_ * op_.layout.stage_bytes;
    barriers_.is_full[stage_].wait(phase_);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const Pairs a = ldmatrix(first ^ 32 * step), &b = inputs[step / 2];
      mma(acc, a[0], a[1], a[2], a[3], b[step % 2 * 2], b[step % 2 * 2 + 1]);
    }
    if (--refills_ >= 0) {
      fence_proxy_async();
      barriers_.is_empty[stage_].warp_arrives();
    }
    if (++stage_ == op_.layout.stages) stage_ = 0, ++phase_;
  }

  /// No other block arrives before LoRA's all have.
  __device__ __forceinline__ void wait_for_ranks() const {
    int arrived = 0;
    while (arrived < op_.module.first_block)
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(arrived) : "l"(op_.arrivals) : "memory");
    arrive();
  }

  /// A warp's sums of a pass for one input row. Its sum of squares follows them.
  __device__ float* partials(int warp, int row) const {
    auto* first = reinterpret_cast<float*>(&shared_as<std::byte>() + op_.layout.partials_offset);
    return first + row * partial_floats(kRows) + warp * (kPassRows + 1);
  }

  /// Those of the first tiles, whose place the next ones then take.
  __device__ __forceinline__ void put_partials(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane_col() + i;
      if (row >= op_.rows) continue;
      float* to = partials(threadIdx.x / kWarp, row);
#pragma unroll
      for (int j = 0; j < 2 * kPassTiles; ++j) to[8 * j + lane_row()] = sums.tiles[j / 2][j % 2 * 2 + i];
      if (row == lane_row()) to[kPassRows] = sums.squares[i];
    }
#pragma unroll
    for (int tile = kPassTiles; tile < kBandTiles; ++tile) sums.tiles[tile - kPassTiles] = sums.tiles[tile];
  }

  __device__ __forceinline__ Addends load_addends(int first) const {
    Addends addends{};
    if (is_own(first) && own_.addend) addends.residual = own_element(own_.addend, first);
    if (is_own(first) && own_.bias != nullptr) addends.bias = own_.bias[own_weight_row(first)];
    return addends;
  }

  /// The ranks of other adapters are zero, and most of them are skipped.
  __device__ __forceinline__ float lora_expand(int first) const {
    constexpr int kAtOnce = 16 / kRows;  // as the registers allow
    const int end = first_rank_ + op_.slot_ranks;
    float sum = 0;
#pragma unroll 1
    for (int rank = max(0, first_rank_) & ~7; rank < end; rank += 8 * kAtOnce) {
      const auto* ranks = reinterpret_cast<const uint4*>(op_.shrink.out[own_row_] + rank);
      Pairs b[kAtOnce], x[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        b[i] = load_pairs_if(rank + 8 * i < end, own_.lora_b[own_weight_row(first)] + rank + 8 * i);
        x[i] = rank + 8 * i < end ? same_bits<Pairs>(__ldcg(ranks + i)) : Pairs{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && rank + 8 * i < end; ++i) {
        const Floats<8> left = unpair(x[i]), right = unpair(b[i]);
        float part = 0;
#pragma unroll
        for (int j = 0; j < 8; ++j) part += left[j] * right[j];
        sum += part;
      }
    }
    return sum;
  }

  __device__ __forceinline__ void finish(int first, const Addends& addends) const {
    if (!__any_sync(kFullMask, is_own(first))) return;
    const auto total = [this](int place) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += partials(warp, own_row_)[place];
      return sum;
    };
    float value = total(threadIdx.x % kPassRows);
    if (op_.gain != nullptr) value *= rsqrtf(total(kPassRows) * op_.inverse_k + op_.epsilon);
    value += static_cast<float>(addends.residual) + static_cast<float>(addends.bias);
    if (own_.lora_b && is_own(first)) value += lora_expand(first);
    if (own_.gated) value = activated(value, op_.function) * __shfl_down_sync(kFullMask, value, kTile / 2);
    if (makes_ranks() && static_cast<unsigned>(own_col(first) - first_rank_) >= op_.slot_ranks) value = 0;
    if (is_own(first) && !is_up_) own_element(own_.out, first) = value;
  }

  const Linear& op_;
  const Gemv& own_;
  Barriers& barriers_ = shared_as<Barriers>();
  const bool is_up_ = own_.gated && threadIdx.x % kTile >= kTile / 2;
  const int place_in_box_ = threadIdx.x % (own_.gated ? kTile / 2 : kTile), own_row_ = threadIdx.x / kPassRows;
  const int first_own_col_ = own_.first_col() + threadIdx.x % kPassRows / kTile * own_.tile_cols + place_in_box_;
  const int own_end_ = place_in_box_ < own_.tile_cols && own_row_ < op_.rows
                           ? min(own_.cols, own_.first_col() + own_.tiles * own_.tile_cols)
                           : 0;
  const uint32_t weights_ = shared_address(&barriers_) + op_.layout.stages_offset + weight_offset();
  int stage_ = 0, phase_ = 0, refills_ = own_.tiles * op_.steps - op_.layout.stages, first_rank_ = 0;
};

/// With so few registers, a block of attention has room beside it. Blocks that have no outputs only keep their SM's
/// place.
template <int kRows>
__global__ void __maxnreg__(80) gemv(const __grid_constant__ Linear op) {
  pdl_launch_dependents();
  if (blockIdx.x >= op.busy_blocks) return pdl_wait();
  const Gemv& own = blockIdx.x < op.module.first_block ? op.shrink : op.module;
  if (Barriers& barriers = shared_as<Barriers>(); threadIdx.x < op.layout.stages)
    barriers.is_full[threadIdx.x].init(1), barriers.is_empty[threadIdx.x].init(kWarps);
  __syncthreads();
  if (threadIdx.x < kThreads) return Consumer<kRows>(op, own).run();
  if (threadIdx.x == kThreads) produce(op, own);
}

/// Shares the op's outputs among the blocks from `first_block` on, at most up to `end_block`.
Gemv divide(const FusedLinear& op, int first_block, int end_block) {
  const int64_t wanted = ceil_div(op.out.cols, end_block - first_block);
  const int64_t tiles = ceil_div(wanted, op.gated() ? kTile / 2 : kTile);
  const int tile_cols = narrow(ceil_div(wanted, tiles));
  const Tensor& weight = op.weight;
  return {.weight = encode_tensor_map<3>(weight.data, {kPanelCols, weight.rows, weight.cols / kPanelCols},
                                         {weight.stride * size_of(weight.dtype), kLineBytes}, tile_cols, kWarps),
          .out = op.out,
          .addend = op.addend,
          .lora_b = op.lora_b,
          .bias = op.bias.row<Bf16>(),
          .cols = narrow(op.out.cols),
          .first_block = first_block,
          .tiles = narrow(tiles),
          .tile_cols = tile_cols,
          .gated = op.gated()};
}

/// The block scheduler would put two blocks of a kernel on half of the SMs, and leave the others to the kernel before
/// it. So a module with no norm takes just over half an SM's shared memory, and one with a norm the rest: a layer has
/// the two kinds in turn. One whose weights are few takes only what it needs.
SharedLayout lay_out(const Linear& op, int most_rows) {
  const int room = narrow((op.gain == nullptr ? 114 : 110) * kKiB);
  const int pitch = std::min(input_depth(most_rows), op.steps) * kLineBytes + narrow(sizeof(Pairs));
  const int partials = narrow(sizeof(Barriers)) + kWarps * (op.rows + (op.gain != nullptr ? 1 : 0)) * pitch;
  const int offset = narrow(round_up(partials + op.rows * partial_floats(most_rows) * sizeof(float), alignof(Panel)));
  const int each = std::max(op.shrink.stage_bytes(), op.module.stage_bytes());
  const int stages =
      std::min({kMaxStages, op.steps * std::max(op.shrink.tiles, op.module.tiles), (room - offset) / each});
  const int needed = offset + stages * each;
  return {pitch, partials, offset, stages, each, 4 * needed <= room ? needed : room};
}

template <int kRows>
void launch_gemv(const Context& context, const FusedLinear& op) {
  const int ranks = narrow(op.lora_a.rows), processors = context.target.processors;
  const Tensor scratch{context.workspace.data(), DType::bf16, op.in.rows, ranks, ranks};
  const Gemv shrink = ranks > 0 ? divide({scratch, op.in, op.lora_a}, 0, std::min(ranks / 8, processors / 4))
                                : divide(op, 0, processors);
  const Gemv module = ranks > 0 ? divide(op, shrink.end_block(), processors) : shrink;
  Linear linear{.shrink = shrink,
                .module = module,
                .in = op.in,
                .gain = op.norm_weight.row<Bf16>(),
                .slots = op.adapters.slots.row<int32_t>(),
                .arrivals = context.counters,
                .busy_blocks = module.end_block(),
                .rows = narrow(op.in.rows),
                .size_k = narrow(op.in.cols),
                .steps = narrow(ceil_div(op.in.cols, kStepK)),
                .slot_ranks = op.adapters.slots ? narrow(op.adapters.width) : ranks,
                .inverse_k = 1 / static_cast<float>(op.in.cols),
                .epsilon = op.epsilon,
                .adds_one = op.gain_offset != 0,
                .function = op.function};
  linear.layout = lay_out(linear, kRows);
  leave_room_for_dependents(gemv<kRows>);
  launch(context, gemv<kRows>, {blocks_for(processors, 1), kThreads + kWarp, static_cast<size_t>(linear.layout.bytes)},
         linear);
}

}  // namespace

void run_gemv_sm90a(const Context& context, const FusedLinear& op) {
  op.in.rows <= 4 ? launch_gemv<4>(context, op) : launch_gemv<kFusedRows>(context, op);
}

}  // namespace onefit::cuda
