#include "backends/cuda/collectives.h"

#if __has_include(<nccl.h>)
#include <dlfcn.h>
#include <nccl.h>

#include <cstring>

#define NCCL(function) reinterpret_cast<decltype(&(function))>(nccl_symbol(#function))
#endif

namespace onefit::cuda {

#ifdef NCCL
namespace {

void* nccl_symbol(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW);
  require(library != nullptr, "Several GPUs need NCCL, and libnccl.so.2 does not load. Install onefit[cuda].");
  return dlsym(library, name);
}

void check_nccl(ncclResult_t status) {
  if (status == ncclSuccess) return;
  fail("NCCL failed: ", NCCL(ncclGetErrorString)(status), ". ", NCCL(ncclGetLastError)(nullptr));
}

}  // namespace

void Collectives::join(const Membership& member) {
  ncclUniqueId id;
  if (member.rank == 0) {
    check_nccl(NCCL(ncclGetUniqueId)(&id));
    member.post("id", {std::begin(id.internal), std::end(id.internal)});
  }
  std::memcpy(id.internal, member.read("id").data(), sizeof(id.internal));
  ncclComm_t team = nullptr;
  check_nccl(NCCL(ncclCommInitRank)(&team, member.size, id, member.rank));
  // Aborting, unlike destroying, waits for no other rank. The streams have ended by then.
  teams_[member.team] = {team, NCCL(ncclCommAbort)};
}

void Collectives::run(const Context& context, const Collective& op) const {
  ncclComm_t team = teams_.at(op.team).get();
  void* data = op.data.data;
  const ncclDataType_t type = op.data.dtype == DType::f32 ? ncclFloat32 : ncclBfloat16;
  switch (op.exchange) {
    case Exchange::sum:
      return check_nccl(NCCL(ncclAllReduce)(data, data, op.data.count(), type, ncclSum, team, context.stream));
    case Exchange::sum_at_root:
      follow(context.side_stream, context.stream);
      return check_nccl(
          NCCL(ncclReduce)(data, data, op.data.count(), type, ncclSum, op.root, team, context.side_stream));
    case Exchange::gather:
      return check_nccl(NCCL(ncclAllGather)(op.in.data, data, op.in.bytes(), ncclUint8, team, context.stream));
    case Exchange::broadcast:
      return check_nccl(NCCL(ncclBroadcast)(data, data, op.data.bytes(), ncclUint8, op.root, team, context.stream));
  }
}
#else
void Collectives::join(const Membership& /*member*/) {
  fail(
      "Several GPUs need NCCL, and onefit was built without it. Install NCCL with its headers, and then onefit again.");
}

void Collectives::run(const Context& /*context*/, const Collective& /*op*/) const { expect(false, "a team"); }
#endif

void run(const Context& context, const Collective& op) { context.collectives.run(context, op); }

}  // namespace onefit::cuda
