// A four-bit linear module for a batch of decoding rows.
//
// The matrix is cut into bands of rows, and each band into steps of K. One block an SM takes an even share of all the
// steps (stream-K), and pipelines their codes and inputs through shared memory. A second kernel adds up the blocks'
// partials, in a fixed order.
#include <cuda_pipeline_primitives.h>

#include "backends/cuda/quant/bnb4_linear.cuh"

namespace onefit::cuda {
namespace {

constexpr int kGroup = 8;  // input rows of one MMA
constexpr int kBand = kQuantizedBand;
constexpr int kTiles = 2;  // of a band, for each warp
constexpr int kThreads = kBand / kTile / kTiles * kWarp;
constexpr int kStep = 2 * kScaleGroup;

/// As many as shared memory holds. Compute capability 7.5 has room for one and no `cp.async`, so there the next step
/// waits in registers.
constexpr int stages_for(int capability) {
  return capability < 80 ? 1 : shared_memory_limit(capability) < 160 * kKiB ? 2 : 4;
}

/// Which block takes which steps, counted through all bands, and where the partials go.
struct StreamK {
  int band_steps, steps, blocks, rows;
  float* partials;

  __device__ int first_step(int block) const { return block * steps / blocks; }
  __device__ int owner(int step) const { return ((step + 1) * blocks - 1) / steps; }

  /// Each next partial has a later block or a later band, so the sum of the two indexes it.
  __device__ float* partial(int block, int band, int row) const {
    return partials + ((block + band) * rows + row) * kBand;
  }

  __device__ __forceinline__ Floats<4> total(int row, int col) const {
    const int band = col / kBand, last = owner((band + 1) * band_steps - 1);
    Floats<4> sum{};
#pragma unroll 8
    for (int block = owner(band * band_steps); block <= last; ++block) {
      const Floats<4> values = load<4>(partial(block, band, row) + col % kBand);
      for (int i = 0; i < 4; ++i) sum[i] += values[i];
    }
    return sum;
  }
};

template <class T>
struct Linear : Bnb4Linear<T> {
  StreamK stream_k;

  /// Tiles past the end repeat the last one.
  __device__ int row_of(int band, int tile) const {
    return min(band * kBand + tile * kTile, this->weight_rows - kTile);
  }
};

/// A step, and where a warp's tiles lie in it.
template <class T>
struct Cursor {
  int band, k;
  WeightRow tiles[kTiles];

  __device__ __forceinline__ Cursor(const Linear<T>& op, int step)
      : band(step / op.stream_k.band_steps), k(step % op.stream_k.band_steps * kStep) {
    find(op);
  }

  __device__ __forceinline__ void advance(const Linear<T>& op) {
    k += kStep;
    if (k < op.size_k) return;
    k = 0;
    ++band;
    find(op);
  }

  __device__ __forceinline__ void find(const Linear<T>& op) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i] = op.find(op.row_of(band, threadIdx.x / kWarp * kTiles + i));
  }
};

/// Rows are kept in chunks of 16 bytes, swizzled against bank conflicts.
template <int kGroups>
struct Stage {
  Pairs code_chunks[kBand][4];
  Pairs input_chunks[kGroups * kGroup][16];

  __device__ Pairs& codes(int row, int chunk) { return code_chunks[row][chunk ^ row / 2 % 4]; }
  __device__ Pairs& inputs(int row, int chunk) { return input_chunks[row][chunk ^ row % 2 * 4]; }
};

template <int kGroups, int kStages>
struct Shared {
  LookupTable table;
  Stage<kGroups> stages[kStages];
};

__device__ __forceinline__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ __forceinline__ void cp_async([[maybe_unused]] Pairs& to, [[maybe_unused]] const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(&to)), "l"(from));
#endif
}

/// Lanes 8i to 8i + 7 name the chunks of result i, in which lane (g, t) gets word t of chunk g.
__device__ __forceinline__ Pairs ldmatrix(const Pairs& chunk) {
  Pairs words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(&chunk)));
  return words;
}

/// A lane's share of a block's work. Its warp multiplies its tiles of each band with all input rows.
template <class T, int kGroups, int kStages>
class Gemm {
 public:
  __device__ __forceinline__ Gemm(const Linear<T>& op, Shared<kGroups, kStages>& shared)
      : op_(op),
        shared_(shared),
        first_(op.stream_k.first_step(blockIdx.x)),
        count_(op.stream_k.first_step(blockIdx.x + 1) - first_),
        ahead_(op, first_),
        next_(ahead_) {}

  __device__ __forceinline__ void mainloop() {
    prologue();
    for (int step = 0; step < count_; ++step) {
      const int band = next_.band, k = next_.k;
      float scales[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i) scales[i] = next_.tiles[i].slice->scale(stored_[i]);
      await_step();
      if (const int later = step + kAhead; later < count_) {
        copy_inputs(shared_.stages[later % kStages], ahead_.k);
        copy_codes(shared_.stages[later % kStages]);
      }
      commit_copies();
      next_.advance(op_);
      read_scales();

      add_scale_group(shared_.stages[step % kStages], 0, scales);
      if (k + kScaleGroup < op_.size_k) add_scale_group(shared_.stages[step % kStages], 1, scales);
      if (k == 0) lora_expand(band);
      if (next_.k == 0 || step + 1 == count_) write_partial(band);
    }
  }

 private:
  static constexpr int kAhead = kStages > 1 ? kStages - 1 : 1;  // steps that are on their way
  static constexpr int kCodeCopies = 2 * kTiles, kInputCopies = kGroups * kGroup / (kThreads / 16);

  /// The weights are on their way before the kernel that makes the inputs has ended.
  __device__ __forceinline__ void prologue() {
    for (int step = 0; step < min(kAhead, count_); ++step) copy_codes(shared_.stages[step]);
    read_scales();
    shared_.table.template fill<T, kThreads>(op_.slices[0].codebook);
    pdl_wait();
    for (int step = 0, k = next_.k; step < kAhead; ++step, k = k + kStep < op_.size_k ? k + kStep : 0) {
      if (step < count_) copy_inputs(shared_.stages[step], k);
      commit_copies();
    }
  }

  __device__ __forceinline__ void start_copy(Pairs& to, Pairs& held, const void* from) {
    if constexpr (kStages > 1) {
      cp_async(to, from);
    } else {
      held = load_pairs(from);
    }
  }

  __device__ __forceinline__ void commit_copies() {
    if constexpr (kStages > 1) __pipeline_commit();
  }

  /// Until the next step's codes and inputs are in their stage, and all have done with the last one's.
  __device__ __forceinline__ void await_step() {
    if constexpr (kStages > 1) {
      __pipeline_wait_prior(kStages - 2);
    } else {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kCodeCopies; ++i) code_chunk(shared_.stages[0], i) = held_codes_[i];
#pragma unroll
      for (int i = 0; i < kInputCopies; ++i) shared_.stages[0].inputs(input_row(i), threadIdx.x % 16) = held_inputs_[i];
    }
    __syncthreads();
  }

  /// Where this thread's copies go.
  __device__ __forceinline__ Pairs& code_chunk(Stage<kGroups>& stage, int i) const {
    return stage.codes(row_in_band(i / 2) + g_ + i % 2 * 8, t_);
  }

  __device__ __forceinline__ int input_row(int i) const { return i * (kThreads / 16) + threadIdx.x / 16; }

  __device__ __forceinline__ void copy_codes(Stage<kGroups>& stage) {
#pragma unroll
    for (int i = 0; i < kCodeCopies; ++i) {
      const int k = ahead_.k + 32 * t_, row = g_ + i % 2 * 8;
      const uint8_t* from =
          ahead_.tiles[i / 2].slice->codes + (ahead_.tiles[i / 2].first + (row * op_.size_k + k) >> 1);
      if (k < op_.size_k) start_copy(code_chunk(stage, i), held_codes_[i], from);
    }
    ahead_.advance(op_);
  }

  /// Rows past the last keep what they hold: a row's results depend on no other row.
  __device__ __forceinline__ void copy_inputs(Stage<kGroups>& stage, int first_k) {
    const int chunk = threadIdx.x % 16, k = first_k + 8 * chunk;
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      const int row = input_row(i);
      if (row < op_.rows && k < op_.size_k) start_copy(stage.inputs(row, chunk), held_inputs_[i], op_.in[row] + k);
    }
  }

  /// The four lanes of rows g and g + 8 each read one of their scales, a step before it is used.
  __device__ __forceinline__ void read_scales() {
    const int within = (g_ + t_ % 2 * 8) * op_.size_k + min(next_.k + t_ / 2 * kScaleGroup, op_.size_k - kScaleGroup);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) stored_[i] = next_.tiles[i].slice->stored_scale(next_.tiles[i].first + within);
  }

  __device__ __forceinline__ void add_scale_group(Stage<kGroups>& stage, int scale_group,
                                                  const float (&scales)[kTiles]) {
    Pairs entries[kTiles][4];  // rows g and g + 8 of the scale group's first half, and then of its second
    float row_scales[kTiles][2];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Pairs words = ldmatrix(stage.codes(row_in_band(tile) + lane_ % 16, 2 * scale_group + lane_ / 16));
      for (int i = 0; i < 4; ++i) entries[tile][i] = shared_.table.look_up(words[i]);
      for (int i = 0; i < 2; ++i)
        row_scales[tile][i] = __shfl_sync(kFullMask, scales[tile], 4 * g_ + 2 * scale_group + i);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Pairs x[2];
      for (int half = 0; half < 2; ++half) x[half] = stage.inputs(group * kGroup + g_, 8 * scale_group + 4 * half + t_);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        Floats<4> group_acc{};
        for (int half = 0; half < 2; ++half)
          mma<T>(group_acc, entries[tile][2 * half], entries[tile][2 * half + 1], x[half]);
        for (int n = 0; n < 4; ++n) acc_[tile][group][n] += row_scales[tile][n / 2] * group_acc[n];
      }
    }
  }

  /// LoRA's B matrix extends K a little, which goes with a band's first step.
  __device__ __forceinline__ void lora_expand(int band) {
    for (int first = 0; first < op_.ranks; first += 32) {
      const int k = first + 8 * t_;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int first_row = op_.row_of(band, row_in_band(tile) / kTile);
        const Pairs upper = load_pairs_if(k < op_.ranks, op_.lora_b[first_row + g_] + k);
        const Pairs lower = load_pairs_if(k < op_.ranks, op_.lora_b[first_row + g_ + 8] + k);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const int row = group * kGroup + g_;
          mma<T>(acc_[tile][group], upper, lower,
                 load_pairs_if(k < op_.ranks && row < op_.rows, op_.rank_values[row] + k));
        }
      }
    }
  }

  __device__ __forceinline__ void write_partial(int band) {
    float* partial = op_.stream_k.partial(blockIdx.x, band, 2 * t_) + row_in_band(0) + g_;
#pragma unroll
    for (int i = 0; i < kGroups * kTiles * 4; ++i) {
      const int group = i / 4 / kTiles, tile = i / 4 % kTiles, n = i % 4, row = group * kGroup + n % 2;
      if (row + 2 * t_ < op_.rows) partial[row * kBand + tile * kTile + n / 2 * 8] = acc_[tile][group][n];
      acc_[tile][group][n] = 0;
    }
  }

  __device__ __forceinline__ int row_in_band(int tile) const { return (threadIdx.x / kWarp * kTiles + tile) * kTile; }

  const Linear<T>& op_;
  Shared<kGroups, kStages>& shared_;
  const int lane_ = threadIdx.x % kWarp, g_ = lane_ / 4, t_ = lane_ % 4;
  const int first_, count_;
  Cursor<T> ahead_, next_;  // to be copied, and to be multiplied
  Bnb4View::StoredScale stored_[kTiles];
  Pairs held_codes_[kCodeCopies] = {}, held_inputs_[kInputCopies] = {};  // with one stage
  Floats<4> acc_[kTiles][kGroups] = {};
};

template <class T, int kGroups>
__global__ void __launch_bounds__(kThreads, 1) bnb4_gemm(const __grid_constant__ Linear<T> op) {
  extern __shared__ Pairs memory[];
  constexpr int kStages = stages_for(kCapability);
  static_assert(sizeof(Shared<kGroups, kStages>) <= shared_memory_limit(kCapability));
  if constexpr (kIsCompiled<T>)
    Gemm<T, kGroups, kStages>(op, *reinterpret_cast<Shared<kGroups, kStages>*>(memory)).mainloop();
}

template <class T, int kGroups>
void launch_gemm(const Context& context, const Linear<T>& op) {
  const size_t bytes = sizeof(LookupTable) + stages_for(context.build.capability) * sizeof(Stage<kGroups>);
  launch(context, bnb4_gemm<T, kGroups>, {op.stream_k.blocks, kThreads, bytes}, op);
}

template <class T>
void reduce_partials(const Context& context, const Linear<T>& op) {
  for_packs<4>(context, {.rows = op.rows, .cols = op.cols}, [op] __device__(int row, int col) {
    const auto add = [](Floats<4>& sum, const Floats<4>& more) {
      for (int i = 0; i < 4; ++i) sum[i] += more[i];
    };
    Floats<4> value = op.addend ? load<4>(op.addend[row] + col) : Floats<4>{};
    if (op.bias != nullptr) add(value, load<4>(op.bias + col));
    add(value, op.stream_k.total(row, col));
    if (op.gated()) {
      Floats<4> up = op.stream_k.total(row, op.cols + col);
      if (op.bias != nullptr) add(up, load<4>(op.bias + op.cols + col));
      for (int i = 0; i < 4; ++i) value[i] = activated(value[i], op.function) * up[i];
    }
    store(op.out[row] + col, value);
  });
}

}  // namespace

template <class T>
void run_gemm(const Context& context, const Bnb4Linear<T>& op, float* partials) {
  const int band_steps = narrow(ceil_div(op.size_k, kStep));
  const int steps = band_steps * narrow(ceil_div(op.weight_rows, kBand));
  const Linear<T> linear{op, {band_steps, steps, std::min(steps, context.target.processors), op.rows, partials}};
  if (op.rows <= 2 * kGroup) {
    launch_gemm<T, 2>(context, linear);
  } else if (op.rows <= 4 * kGroup) {
    launch_gemm<T, 4>(context, linear);
  } else {
    launch_gemm<T, kQuantizedPassRows / kGroup>(context, linear);
  }
  reduce_partials(context, linear);
}

template void run_gemm(const Context& context, const Bnb4Linear<Bf16>& op, float* partials);
template void run_gemm(const Context& context, const Bnb4Linear<Fp16>& op, float* partials);

}  // namespace onefit::cuda
