// NCCL is opened at first use, and the little that is needed of its interface is declared here: its headers do not come
// with the CUDA toolkit, and one GPU needs neither them nor the library.
#include "backends/cuda/runtime/collectives.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "backends/cuda/runtime/compatibility.h"

namespace onefit::cuda {
namespace {

using UniqueId = std::array<char, 128>;
constexpr int kSum = 0;
constexpr int kUint8 = 1;
constexpr int kFloat16 = 6;
constexpr int kFloat32 = 7;
constexpr int kBfloat16 = 9;

/// The arguments must have the very types of the function's.
template <class Result, class... Arguments>
Result call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  require(function != nullptr, "Several GPUs need NCCL, and libnccl.so.2 is missing or too old. Install onefit[cuda].");
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

template <class... Arguments>
void nccl(const char* name, Arguments... arguments) {
  const int status = call<int>(name, arguments...);
  if (status == 0) return;
  fail("NCCL failed: ", call<const char*>("ncclGetErrorString", status), ". ",
       call<const char*>("ncclGetLastError", nullptr));
}

}  // namespace

void Collectives::join(const Membership& member) {
  int version = 0;
  nccl("ncclGetVersion", &version);
  check_nccl(version);
  UniqueId id{};
  if (member.rank == 0) {
    nccl("ncclGetUniqueId", &id);
    member.post("id", {id.begin(), id.end()});
  }
  std::ranges::copy(member.read("id"), id.begin());
  void* communicator = nullptr;
  nccl("ncclCommInitRank", &communicator, member.size, id, member.rank);
  // Aborting, unlike destroying, waits for no other rank. The streams have ended by then.
  communicators_[member.process_group] = {communicator, [](void* ended) { call<int>("ncclCommAbort", ended); }};
}

void Collectives::run(const Context& context, const Collective& op) const {
  void* communicator = communicators_.at(op.process_group).get();
  void* data = op.data.data;
  const int type = op.data.dtype == DType::f32 ? kFloat32 : op.data.dtype == DType::f16 ? kFloat16 : kBfloat16;
  switch (op.kind) {
    case CollectiveKind::all_reduce:
      return nccl("ncclAllReduce", data, data, op.data.count(), type, kSum, communicator, context.stream);
    case CollectiveKind::reduce: {
      // The kernels of two communicators can deadlock if they run at once.
      cudaStream_t stream = communicators_.size() > 1 ? context.stream : context.side_stream;
      follow(stream, context.stream);
      return nccl("ncclReduce", data, data, op.data.count(), type, kSum, op.root, communicator, stream);
    }
    case CollectiveKind::all_gather:
      return nccl("ncclAllGather", op.in.data, data, op.in.bytes(), kUint8, communicator, context.stream);
    case CollectiveKind::broadcast:
      return nccl("ncclBroadcast", data, data, op.data.bytes(), kUint8, op.root, communicator, context.stream);
  }
}

void run(const Context& context, const Collective& op) { context.collectives.run(context, op); }

}  // namespace onefit::cuda
