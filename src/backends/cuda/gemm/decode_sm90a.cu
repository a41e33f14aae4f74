// A whole linear module for a batch of decoding rows, on Hopper.
//
// The weights are wgmma's A operand and the tokens its N, so that a tile is as narrow as the batch. Two warps fill a
// ring of stages by TMA, with weights even before the inputs are there; a block is small enough to do that while the
// kernel before it runs. Each warpgroup takes 64 rows of the weights. A norm's gain is applied to them in registers,
// and its divisor to the result. The blocks of a cluster split K, and send each other their sums.
//
// A further warpgroup computes LoRA's x · lora_aᵀ over the block's part of K. That and lora_b then make one more stage.
#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/gemm/gemm.h"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {
namespace {

constexpr int kMaxStages = 16;
/// The next kernel may start when so many steps are left to load. Its weights then keep the memory busy between the
/// two.
constexpr int kLaunchSteps = 4;
constexpr int kProducers = 2;                         // warps
constexpr int kRowBytes = kPanelCols * sizeof(Bf16);  // of a stage

/// A warp's 16 rows of half a stage, as the A operands of two wgmmas.
using Fragments = std::array<Pairs, 2>;

/// The first of each eight of a warp's rows.
struct WarpRows {
  int upper, lower;

  /// The row whose address a lane gives to `ldmatrix`.
  __device__ int of_lane() const { return (threadIdx.x % 16 < 8 ? upper : lower) + threadIdx.x % 8; }
};

__device__ __forceinline__ Fragments load_fragments(const std::byte* tile, int half, WarpRows rows) {
  const unsigned row = rows.of_lane();
  const uint32_t first = shared_address(tile) + row * kRowBytes + 16 * (threadIdx.x / 16 % 2 ^ row % 8);
  return {ldmatrix(first ^ 64 * half), ldmatrix(first ^ (64 * half + 32))};
}

/// Rows of 64 numbers, which may be fewer than a panel has.
__device__ __forceinline__ Panel& as_panel(std::byte* rows) { return *reinterpret_cast<Panel*>(rows); }

/// `Panel::tma_load` for what is read once, and so is the first to leave the L2 cache.
__device__ __forceinline__ void stream_box(std::byte* to, const CUtensorMap& matrix, int row, int col,
                                           Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, "
      "%3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&matrix), "r"(col), "r"(row), "r"(barrier.address()), "l"(evict_first())
      : "memory");
}

/// For boxes of so many rows of a matrix, which may be absent.
CUtensorMap map_of_boxes(const Tensor& t, int64_t rows) {
  if (!t) return {};
  return encode_tensor_map<2>(t.data, {t.cols, t.rows}, {t.stride * size_of(t.dtype)}, rows);
}

/// The start of shared memory. The stages follow, each with lora_a, the inputs and the weights.
template <int kTokens>
struct alignas(1024) Header {
  Pairs gains[kMaxStages][8];
  float squares[kMaxDecodeSplits][kTokens];
  Mbarrier is_full[kMaxStages], is_empty[kMaxStages], has_ranks, has_sums;
};

struct Linear {
  CUtensorMap in, weight, lora_a, lora_b;
  Matrix<Bf16> out, addend, lora_b_rows;
  Matrix<float> unrounded;
  const Bf16 *bias, *gain;
  const int32_t* slots;
  int rows, cols, weight_rows, size_k, ranks, slot_ranks;
  float inverse_k, epsilon;
  bool adds_one;  // to the gain
  Activation function;
  int groups, stages, stage_bytes;
  int sums_offset;   // from the first stage. Zero means that the sums take the place of the stages.
  bool is_direct;    // The weights need no gain, and their rows are in the order of the output.
  bool is_resident;  // All of a block's weights fit its stages, so the next kernel takes nothing from it by starting.

  __device__ bool gated() const { return weight_rows > cols; }
  __device__ int box_rows() const { return 32 * groups; }
};

/// A block's share of the module. A gated tile has one box of the gate, and the same box of up. If it `kIsTight`, its
/// registers hold the weights of only half a stage.
template <int kTokens, bool kIsTight>
class Block {
 public:
  __device__ explicit Block(const Linear& op)
      : op_(op),
        first_step_(op.size_k / kPanelCols * blockIdx.x / gridDim.x),
        steps_(op.size_k / kPanelCols * (blockIdx.x + 1) / gridDim.x - first_step_) {}

  __device__ __forceinline__ void run() {
    if (op_.is_resident) pdl_launch_dependents();
    const int consumers = blockDim.x / kWarp - kProducers;
    if (threadIdx.x < op_.stages) {
      header_.is_full[threadIdx.x].init(kProducers);
      header_.is_empty[threadIdx.x].init(consumers);
    }
    if (threadIdx.x == kWarp) header_.has_ranks.init(4), header_.has_sums.init(4 * op_.groups);
    __syncthreads();
    if (op_.sums_offset > 0) cluster_arrive();
    if (warp_ < consumers) return consume();
    if (threadIdx.x % kWarp == 0) warp_ == consumers ? produce_weights() : produce_inputs();
    __syncwarp();
    if (op_.sums_offset > 0) cluster_wait();
    end_mainloops();
  }

 private:
  static constexpr int kInputBytes = kTokens * kRowBytes;
  static constexpr int kOctets = kTokens / 8;              // An accumulator has four floats for each eight tokens.
  static constexpr int kSquarePasses = (kOctets + 1) / 2;  // of a warpgroup over a stage's inputs
  using Squares = Floats<kSquarePasses>;

  struct Position {
    int stage = 0, phase = 0;
  };

  __device__ void advance(Position& at) const {
    if (++at.stage == op_.stages) at.stage = 0, ++at.phase;
  }

  __device__ std::byte* lora_a(int stage) const {
    return reinterpret_cast<std::byte*>(&header_ + 1) + stage * op_.stage_bytes;
  }
  __device__ std::byte* inputs(int stage) const { return lora_a(stage) + op_.ranks * kRowBytes; }
  __device__ std::byte* tile(int stage) const { return inputs(stage) + kInputBytes; }

  /// With the one for lora_b.
  __device__ int all_steps() const { return steps_ + (op_.ranks > 0); }
  __device__ int col_of(int step) const { return (first_step_ + step) * kPanelCols; }
  __device__ int first_row(int box) const {
    return op_.gated() ? blockIdx.y * op_.box_rows() + box * op_.cols : (2 * blockIdx.y + box) * op_.box_rows();
  }

  __device__ __forceinline__ void produce_weights() const {
    const int box_bytes = op_.box_rows() * kRowBytes, upper = first_row(0), lower = first_row(1);
    Position at;
#pragma unroll 1
    for (int step = 0; step < all_steps(); ++step, advance(at)) {
      const CUtensorMap& matrix = step < steps_ ? op_.weight : op_.lora_b;
      const int col = step < steps_ ? col_of(step) : 0;
      Mbarrier& barrier = header_.is_full[at.stage];
      header_.is_empty[at.stage].wait(at.phase - 1);
      barrier.arrive_expect_tx(2 * box_bytes);
      stream_box(tile(at.stage), matrix, upper, col, barrier);
      stream_box(tile(at.stage) + box_bytes, matrix, lower, col, barrier);
    }
  }

  /// With what is read along with them.
  __device__ __forceinline__ void produce_inputs() const {
    const int bytes = kInputBytes + (op_.ranks + (op_.gain != nullptr)) * kRowBytes;
    const auto load_parameters = [&](int step, int stage) {
      Mbarrier& barrier = header_.is_full[stage];
      barrier.arrive_expect_tx(step < steps_ ? bytes : 0);
      if (step == steps_) return;
      if (op_.ranks > 0) as_panel(lora_a(stage)).tma_load(op_.lora_a, 0, col_of(step), barrier);
      if (op_.gain != nullptr) bulk_copy(header_.gains[stage], op_.gain + col_of(step), kRowBytes, barrier);
    };
    const auto load_inputs = [&](int step, int stage) {
      as_panel(inputs(stage)).tma_load(op_.in, 0, col_of(step), header_.is_full[stage]);
    };
    const int ahead = min(all_steps(), op_.stages);
    asm volatile("prefetch.tensormap [%0];" ::"l"(&op_.in));
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) load_parameters(step, step);
    cudaGridDependencySynchronize();
#pragma unroll 1
    for (int step = 0; step < min(ahead, steps_); ++step) load_inputs(step, step);
    Position at;
#pragma unroll 1
    for (int step = ahead; step < all_steps(); ++step, advance(at)) {
      if (all_steps() - step <= kLaunchSteps) pdl_launch_dependents();
      header_.is_empty[at.stage].wait(at.phase);
      if (op_.gain != nullptr) fence_proxy_async();
      load_parameters(step, at.stage);
      if (step < steps_) load_inputs(step, at.stage);
    }
    pdl_launch_dependents();
  }

  /// After this there is room for the sums in all the cluster.
  __device__ __forceinline__ void end_mainloops() const {
    if (gridDim.x == 1) return __syncthreads();
    if (op_.sums_offset > 0) return;
    cluster_arrive();
    cluster_wait();
  }

  __device__ bool makes_ranks() const { return warp_ >= 4 * op_.groups; }

  /// In the tile, or in lora_a, whose last rows stand in for those that it lacks.
  __device__ WarpRows tile_rows() const {
    if (makes_ranks()) return {min(warp_ % 4 * 16, op_.ranks - 8), min(warp_ % 4 * 16 + 8, op_.ranks - 8)};
    return op_.gated() ? WarpRows{8 * warp_, op_.box_rows() + 8 * warp_} : WarpRows{16 * warp_, 16 * warp_ + 8};
  }

  __device__ WarpRows whole_rows() const {
    const int upper = first_row(0) + (op_.gated() ? 8 : 16) * warp_;
    return {upper, upper + (op_.gated() ? op_.cols : 8)};
  }

  __device__ __forceinline__ Fragments with_gain(Fragments a, int stage, int half) const {
    if (op_.gain == nullptr) return a;
    const Pairs gains = ldmatrix(shared_address(&header_.gains[stage][4 * half + threadIdx.x % kWarp / 8]));
    const auto apply = [&](const auto& function) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t& pair = a[i / 4][i % 4];
        pair = same_bits<uint32_t>(function(same_bits<__nv_bfloat162>(pair), same_bits<__nv_bfloat162>(gains[i / 2])));
      }
    };
    if (op_.adds_one) {
      apply([](auto weight, auto gain) { return __hfma2(weight, gain, weight); });
    } else {
      apply([](auto weight, auto gain) { return __hmul2(weight, gain); });
    }
    return a;
  }

  /// Eight threads share a token.
  __device__ __forceinline__ void add_squares(Squares& squares, int stage) const {
#pragma unroll
    for (int pass = 0; pass < kSquarePasses; ++pass) {
      const int chunk = (pass * kWarpgroupThreads + threadIdx.x) % (8 * kTokens);
      const Floats<8> x = unpair(load_pairs(inputs(stage) + chunk * sizeof(Pairs)));
#pragma unroll
      for (int i = 0; i < 8; ++i) squares[pass] += x[i] * x[i];
    }
  }

  /// Starts acc += the weights, which are `fragments(half)`, times the stage's inputs.
  template <class Read>
  __device__ __forceinline__ void start_gemm(Accumulator<kTokens>& acc, int stage, const Read& fragments) const {
    constexpr int kHalves = kIsTight ? 1 : 2;  // at a time
    const Panel& x = as_panel(inputs(stage));
#pragma unroll
    for (int first = 0; first < 2; first += kHalves) {
      if (first > 0) wgmma_wait(acc);
      Fragments a[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) a[half] = fragments(first + half);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) wgmma<false>(acc, a[i / 2][i % 2], x.k_major(2 * first + i), true);
      wgmma_commit();
    }
  }

  /// Makes the ranks the inputs of that stage, with zeros for those that are not the token's own.
  __device__ __forceinline__ void put_ranks(const Accumulator<kTokens>& acc, int stage) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int token = 8 * octet + lane_row();
      const bool has_slots = op_.slots != nullptr;
      const int first_kept = has_slots ? op_.slots[min(token, op_.rows - 1)] * op_.slot_ranks : 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int chunk = warp_ % 4 * 2 + i;
        const uint32_t pair = transposed(pair_of(acc[4 * octet + 2 * i], acc[4 * octet + 2 * i + 1]));
        const bool is_kept =
            static_cast<unsigned>(8 * chunk + lane_col() - first_kept) < (has_slots ? op_.slot_ranks : op_.ranks);
        auto* row = reinterpret_cast<Pairs*>(inputs(stage) + token * kRowBytes);
        row[chunk ^ lane_row()][threadIdx.x % 4] = is_kept ? pair : 0;
      }
    }
    fence_proxy_async();
    header_.has_ranks.warp_arrives();
  }

  /// Weights that need no gain go to the tensor cores from where they lie. Only a stage that is filled again is
  /// waited for.
  __device__ __forceinline__ void multiply_directly(Accumulator<kTokens>& acc, Position& at) const {
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, advance(at)) {
      const Panel& weights = as_panel(makes_ranks() ? lora_a(at.stage) : tile(at.stage) + warp_ / 4 * sizeof(Panel));
      header_.is_full[at.stage].wait(at.phase);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma<false>(acc, weights.k_major(i), as_panel(inputs(at.stage)).k_major(i), true);
      wgmma_commit();
      if (step + op_.stages >= all_steps()) continue;
      wgmma_wait();
      header_.is_empty[at.stage].warp_arrives();
    }
    wgmma_wait(acc);
  }

  __device__ __forceinline__ void multiply(Accumulator<kTokens>& acc, Squares& squares, Position& at) const {
    const WarpRows rows = tile_rows();
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, advance(at)) {
      const std::byte* weights = makes_ranks() ? lora_a(at.stage) : tile(at.stage);
      header_.is_full[at.stage].wait(at.phase);
      start_gemm(acc, at.stage,
                 [&](int half) { return with_gain(load_fragments(weights, half, rows), at.stage, half); });
      if (op_.gain != nullptr && warp_ < 4) add_squares(squares, at.stage);
      wgmma_wait(acc);
      header_.is_empty[at.stage].warp_arrives();
    }
  }

  __device__ __forceinline__ void consume() const {
    const WarpRows whole = whole_rows();
    const bool is_real = !makes_ranks() && whole.upper < op_.cols;
    Floats<2> bias{};
    if (is_real && op_.bias != nullptr) bias = {op_.bias[whole.upper + lane_row()], op_.bias[whole.lower + lane_row()]};
    if (is_real && op_.ranks > 0 && steps_ >= op_.stages)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(op_.lora_b_rows[whole.of_lane()]));
    if (op_.sums_offset > 0) cluster_wait();
    cudaGridDependencySynchronize();
    Accumulator<kTokens> acc{};
    Squares squares{};
    Position at;
    op_.is_direct ? multiply_directly(acc, at) : multiply(acc, squares, at);
    if (op_.ranks > 0) {
      header_.is_full[at.stage].wait(at.phase);
      if (makes_ranks()) {
        put_ranks(acc, at.stage);
        return end_mainloops();
      }
      header_.has_ranks.wait(0);
      start_gemm(acc, at.stage, [&](int half) { return load_fragments(tile(at.stage), half, tile_rows()); });
      wgmma_wait(acc);
    }
#pragma unroll
    for (int pass = 0; pass < kSquarePasses; ++pass) squares[pass] = warp_reduce<8>(squares[pass]);
    gridDim.x == 1 ? finish_alone(acc, squares, bias, is_real) : finish_together(acc, squares, bias, is_real);
  }

  /// Calls `body(token, its sum of squares)` in eight threads for each token.
  template <class Body>
  __device__ __forceinline__ void for_squares(const Squares& squares, const Body& body) const {
    if (op_.gain == nullptr || threadIdx.x >= min(kWarpgroupThreads, 8 * kTokens)) return;
#pragma unroll
    for (int pass = 0; pass < kSquarePasses; ++pass) body(16 * pass + threadIdx.x / 8, squares[pass]);
  }

  /// A lane has two tokens of each octet, and of those this column of the output and the one eight further.
  __device__ int lane_output() const { return whole_rows().upper + lane_row(); }

  template <class T>
  __device__ T* place(Matrix<T> matrix, int token) const {
    return matrix.data + (token * static_cast<int>(matrix.stride) + lane_output());
  }

  __device__ __forceinline__ Floats<4> load_addend(int octet, bool is_real) const {
    Floats<4> addend{};
    if (!is_real || octet >= kOctets) return addend;
    const auto read = [&](auto matrix) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        addend[i] = place(matrix, min(lane_col() + 8 * octet + i % 2, op_.rows - 1))[i / 2 * 8];
    };
    if (op_.unrounded) read(op_.unrounded);
    if (op_.addend) read(op_.addend);
    return addend;
  }

  /// Applies the norm's divisor, given the squares of the lane's two tokens, and the bias.
  __device__ __forceinline__ Floats<4> normalised(Floats<4> y, const Floats<2>& squares, const Floats<2>& bias) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = op_.gain != nullptr ? rsqrtf(squares[i % 2] * op_.inverse_k + op_.epsilon) : 1;
      y[i] = factor * y[i] + bias[i / 2];
    }
    return y;
  }

  template <class T>
  __device__ __forceinline__ void write(Matrix<T> matrix, int octet, const Floats<4>& y) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int token = lane_col() + 8 * octet + i % 2; token < op_.rows) place(matrix, token)[i / 2 * 8] = y[i];
    }
  }

  /// An input that is normed already is the one that training has. Rounding where training does then keeps the two
  /// alike.
  __device__ __forceinline__ void write_gated(int octet, const Floats<4>& y, Activation function) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto taken = [this](float sum) { return op_.gain == nullptr ? static_cast<float>(Bf16(sum)) : sum; };
      const Bf16 value = activated(taken(y[i]), function) * taken(y[i + 2]);
      if (const int token = lane_col() + 8 * octet + i; token < op_.rows) *place(op_.out, token) = value;
    }
  }

  __device__ static Floats<4> part_of(const Accumulator<kTokens>& acc, int octet) {
    return {acc[4 * octet], acc[4 * octet + 1], acc[4 * octet + 2], acc[4 * octet + 3]};
  }

  __device__ __forceinline__ void finish_alone(const Accumulator<kTokens>& acc, const Squares& squares,
                                               const Floats<2>& bias, bool is_real) const {
    for_squares(squares, [this](int token, float sum) {
      if (threadIdx.x % 8 == 0) header_.squares[0][token] = sum;
    });
    end_mainloops();
    if (!is_real) return;
    const auto for_octets = [&](const auto& body) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        body(octet, normalised(part_of(acc, octet), load_raw<2>(&header_.squares[0][8 * octet + lane_col()]), bias));
    };
    if (!op_.gated()) return for_octets([this](int octet, const Floats<4>& y) { write(op_.out, octet, y); });
    if (op_.function == Activation::silu)
      return for_octets([this](int octet, const Floats<4>& y) { write_gated(octet, y, Activation::silu); });
    for_octets([this](int octet, const Floats<4>& y) { write_gated(octet, y, Activation::gelu_tanh); });
  }

  /// A warp's octets go round the cluster, each to the same warp of its owner.
  __device__ __forceinline__ void finish_together(const Accumulator<kTokens>& acc, const Squares& squares,
                                                  const Floats<2>& bias, bool is_real) const {
    const int splits = gridDim.x, mask = splits - 1, first = (blockIdx.x - warp_) & mask;
    const int owned = (kOctets - first + mask) >> (__ffs(splits) - 1);
    const int square_bytes = op_.gain != nullptr && warp_ == 0 ? splits * kTokens * sizeof(float) : 0;
    if (threadIdx.x % kWarp == 0)
      header_.has_sums.arrive_expect_tx(owned * splits * kWarp * sizeof(Floats<4>) + square_bytes);
    Floats<4> addend = load_addend(first, is_real);
    end_mainloops();

    // [warp][octet / splits][sender][lane]
    Floats<4>* sums = reinterpret_cast<Floats<4>*>(lora_a(0) + op_.sums_offset) + warp_ * max(kOctets, splits) * kWarp +
                      threadIdx.x % kWarp;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet)
      header_.has_sums.send((octet + warp_) & mask, sums + ((octet & ~mask) + blockIdx.x) * kWarp, part_of(acc, octet));
    for_squares(squares, [&](int token, float sum) {
      if (threadIdx.x % 8 < splits) header_.has_sums.send(threadIdx.x % 8, &header_.squares[blockIdx.x][token], sum);
    });
    header_.has_sums.wait(0);
#pragma unroll 1
    for (int octet = first; octet < kOctets && is_real; octet += splits) {
      const Floats<4> next_addend = load_addend(octet + splits, true);
      Floats<4> y{};
      Floats<2> total{};
#pragma unroll 2
      for (int sender = 0; sender < splits; ++sender) {
        const Floats<4> part = sums[((octet & ~mask) + sender) * kWarp];
        const Floats<2> own = load_raw<2>(&header_.squares[sender][8 * octet + lane_col()]);
        for (int i = 0; i < 4; ++i) y[i] += part[i];
        for (int i = 0; i < 2; ++i) total[i] += own[i];
      }
      y = normalised(y, total, bias);
      for (int i = 0; i < 4; ++i) y[i] += addend[i];
      op_.gated() ? write_gated(octet, y, op_.function) : write(op_.out, octet, y);
      if (op_.unrounded) write(op_.unrounded, octet, y);
      addend = next_addend;
    }
  }

  const Linear& op_;
  Header<kTokens>& header_ = shared_as<Header<kTokens>>();
  const int warp_ = uniform(threadIdx.x / kWarp);
  const int first_step_, steps_;
};

/// With 64 tokens, two blocks of three warpgroups barely fit an SM's registers.
template <int kTokens, int kMostGroups = 3>
__global__ void __launch_bounds__(kMostGroups* kWarpgroupThreads + kProducers * kWarp, 2)
    decode_linear(const __grid_constant__ Linear op) {
  Block<kTokens, kTokens == 64 && kMostGroups == 3>(op).run();
}

template <int kTokens>
void launch_tiles(const Context& context, const FusedLinear& op, const DecodeTiling& tiling) {
  const int ranks = narrow(op.lora_a.rows), box_rows = 32 * tiling.groups, splits = tiling.splits;
  const dim3 blocks(splits, blocks_for(op.weight.rows, 2 * box_rows));
  const int stage_bytes = (ranks + kTokens + 2 * box_rows) * kRowBytes;
  // Two blocks fit an SM, which keeps a KiB for each.
  const int room = narrow(113 * kKiB - sizeof(Header<kTokens>));
  const int steps = narrow(ceil_div(op.in.cols / kPanelCols, splits)) + (ranks > 0 ? 1 : 0);
  const int stages = std::min({room / stage_bytes, steps, kMaxStages}), ring_bytes = stages * stage_bytes;
  const int sums_bytes =
      splits == 1 ? 0 : 4 * tiling.groups * std::max(kTokens / 8, splits) * kWarp * narrow(sizeof(Floats<4>));
  const int sums_offset = splits > 1 && ring_bytes + sums_bytes <= room ? ring_bytes : 0;
  const Linear linear{.in = map_of_boxes(op.in, kTokens),
                      .weight = map_of_boxes(op.weight, box_rows),
                      .lora_a = map_of_boxes(op.lora_a, ranks),
                      .lora_b = map_of_boxes(op.lora_b, box_rows),
                      .out = op.out,
                      .addend = op.addend,
                      .lora_b_rows = op.lora_b,
                      .unrounded = op.unrounded,
                      .bias = op.bias.row<Bf16>(),
                      .gain = op.norm_weight.row<Bf16>(),
                      .slots = op.adapters.slots.row<int32_t>(),
                      .rows = narrow(op.in.rows),
                      .cols = narrow(op.out.cols),
                      .weight_rows = narrow(op.weight.rows),
                      .size_k = narrow(op.in.cols),
                      .ranks = ranks,
                      .slot_ranks = narrow(op.adapters.width),
                      .inverse_k = 1 / static_cast<float>(op.in.cols),
                      .epsilon = op.epsilon,
                      .adds_one = op.gain_offset != 0,
                      .function = op.function,
                      .groups = tiling.groups,
                      .stages = stages,
                      .stage_bytes = stage_bytes,
                      .sums_offset = sums_offset,
                      .is_direct = !op.norm_weight && !op.gated(),
                      .is_resident = stages == steps};
  const unsigned groups = tiling.groups + (ranks > 0 ? 1 : 0);
  const Grid grid{blocks, groups * kWarpgroupThreads + kProducers * kWarp,
                  sizeof(Header<kTokens>) + std::max(ring_bytes, sums_offset + sums_bytes), blocks.x};
  launch(context, kTokens == 64 && groups < 3 ? decode_linear<64, 2> : decode_linear<kTokens>, grid, linear);
}

}  // namespace

void run_sm90a(const Context& context, const FusedLinear& op) {
  const DecodeTiling tiling = select_tiling(op, context.target);
  const auto launcher = tiling.tokens == 8    ? launch_tiles<8>
                        : tiling.tokens == 16 ? launch_tiles<16>
                        : tiling.tokens == 32 ? launch_tiles<32>
                                              : launch_tiles<64>;
  launcher(context, op, tiling);
}

}  // namespace onefit::cuda
