#include <map>
#include <optional>
#include <tuple>

#include "backends/cuda/cuda.h"
#include "backends/cuda/gemm/cublaslt.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/runtime/address_range.h"
#include "backends/cuda/runtime/collectives.h"
#include "backends/cuda/runtime/compatibility.h"
#include "backends/cuda/runtime/pinned.h"
#include "backends/cuda/runtime/transfers.h"

namespace onefit::cuda {
namespace {

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using Counters = Owned<unsigned*, cudaFree>;

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

Counters make_counters(cudaStream_t stream) {
  unsigned* memory = nullptr;
  check(cudaMalloc(&memory, kCounters * sizeof(unsigned)));
  Counters counters(memory);
  check(cudaMemsetAsync(memory, 0, kCounters * sizeof(unsigned), stream));
  return counters;
}

GraphExec capture(cudaStream_t stream, const std::function<void()>& ops) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  std::exception_ptr thrown;
  try {
    ops();
  } catch (...) {
    thrown = std::current_exception();
  }
  cudaGraph_t captured = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &captured);
  const Graph graph(captured);
  if (thrown) std::rethrow_exception(thrown);
  check(status);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get()));
  return GraphExec(executable);
}

/// All that must be made and ended with the context current.
struct Resources {
  Stream stream = make_stream();
  Stream side_stream = make_stream();
  Counters counters = make_counters(stream.get());
  Transfers transfers{stream.get()};
  CublasLt cublas;
  Collectives collectives;
  std::optional<AddressRange> arena;
  std::map<int64_t, GraphExec> graphs;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(CUdevice device) : device_(device), target_(describe(device)), context_(device) {
    const Current current(context_);
    const int compiled_for = compiled_capability();
    check_kernels(target_, compiled_for);
    build_ = {.capability = compiled_for, .sm90a = compiled_for_sm90a()};
    own_ = std::make_unique<Resources>();
  }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  ~CudaBackend() override {
    if (!quietly([this] { own_.reset(); })) std::ignore = own_.release();
  }

  std::byte* reserve(int64_t bytes) override {
    const Current current(context_);
    return own_->arena.emplace(device_, bytes).base();
  }

  bool commit(int64_t bytes) override {
    const Current current(context_);
    return own_->arena.value().commit(bytes);
  }

  void release(int64_t bytes) override {
    const Current current(context_);
    finish();
    own_->graphs.clear();
    own_->arena.value().release(bytes);
  }

  void run(const Op& op, std::span<std::byte> workspace) override {
    const Current current(context_);
    const Context context{own_->stream.get(), own_->side_stream.get(), target_,      build_,
                          workspace,          own_->counters.get(),    own_->cublas, own_->collectives};
    std::visit([&context](const auto& arguments) { cuda::run(context, arguments); }, op);
  }

  void join(const Membership& member) override {
    const Current current(context_);
    own_->collectives.join(member);
  }

  void upload(std::byte* to, std::span<const std::byte> from) override {
    const Current current(context_);
    own_->transfers.upload(to, from);
  }

  std::future<Bytes> download(const std::byte* from, int64_t bytes) override {
    const Current current(context_);
    return std::async(std::launch::deferred, [this, result = own_->transfers.download(from, bytes)]() mutable {
      const Current waiting(context_);
      return result.get();
    });
  }

  void fetch(std::byte* to, Backend& source, const std::byte* from, int64_t bytes) override {
    auto* peer = dynamic_cast<CudaBackend*>(&source);
    if (peer == nullptr) return Backend::fetch(to, source, from, bytes);
    peer->hand_over(*this);
    {
      const Current current(context_);
      own_->arena.value().enable_peer_access(peer->device_);
      peer->own_->arena.value().enable_peer_access(device_);
      check(cuMemcpyPeerAsync(reinterpret_cast<CUdeviceptr>(to), context_.get(), reinterpret_cast<CUdeviceptr>(from),
                              peer->context_.get(), bytes, own_->stream.get()));
    }
    hand_over(*peer);
  }

  HostMemory host_memory(int64_t bytes) override {
    const Current current(context_);
    HostMemory pinned = allocate_pinned(device_, bytes);
    std::byte* const start = pinned.get();
    return {start,
            [this, pinned = std::move(pinned)](std::byte* /*taken*/) mutable { quietly([&] { pinned.reset(); }); }};
  }

  std::future<void> fence() override {
    const Current current(context_);
    const std::shared_ptr<CUevent_st> event(make_event(cudaEventDisableTiming).release(), [this](cudaEvent_t made) {
      const Current ending(context_);
      cudaEventDestroy(made);
    });
    check(cudaEventRecord(event.get(), own_->stream.get()));
    return std::async(std::launch::deferred, [this, event] {
      const Current waiting(context_);
      check(cudaEventSynchronize(event.get()));
    });
  }

  void replay(int64_t key, const std::function<void()>& ops) override {
    const Current current(context_);
    GraphExec& executable = own_->graphs[key];
    if (executable) return check(cudaGraphLaunch(executable.get(), own_->stream.get()));
    ops();  // Libraries make their plans and load their kernels in this run, which is not captured.
    executable = capture(own_->stream.get(), ops);
    check(cudaGraphUpload(executable.get(), own_->stream.get()));
  }

 private:
  using Current = PrimaryContext::Current;

  /// What `next` gets from now on waits for the work so far.
  void hand_over(const CudaBackend& next) const {
    const Current current(context_);
    follow(next.own_->stream.get(), own_->stream.get());
  }

  /// A failure of the work shows again in the next call.
  void finish() {
    for (const Stream* stream : {&own_->side_stream, &own_->stream}) cudaStreamSynchronize(stream->get());
  }

  /// Lets something go once the work so far has ended. False if the driver has shut down with the process, and has
  /// taken everything with it.
  bool quietly(const std::function<void()>& let_go) {
    try {
      const Current current(context_);
      finish();
      let_go();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  CUdevice device_;
  Target target_;
  PrimaryContext context_;
  KernelBuild build_;
  std::unique_ptr<Resources> own_;
};

std::unique_ptr<Backend> open_backend(int index) { return std::make_unique<CudaBackend>(device_at(index)); }

}  // namespace
}  // namespace onefit::cuda

extern "C" __attribute__((visibility("default"))) const onefit::cuda::Plugin* onefit_cuda_plugin() {
  static constexpr onefit::cuda::Plugin kPlugin{onefit::cuda::check_device, onefit::cuda::probe_device,
                                                onefit::cuda::open_backend};
  return &kPlugin;
}
