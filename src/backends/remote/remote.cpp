#include "backends/remote/remote.h"

#include <set>

namespace onefit::remote {
namespace {

using namespace command;  // NOLINT(google-build-using-namespace)

/// Some neighbouring ranks.
struct Audience {
  std::shared_ptr<Cluster> cluster;
  int first = 0;
  int count = 0;

  Audience only(int index) const { return {cluster, first + index, 1}; }

  void tell(const Command& command) const {
    const Bytes bytes = Encoder::encode(command);
    for (int rank = first; rank < first + count; ++rank) cluster->send(rank, bytes);
  }
};

/// A download that the worker keeps until it is fetched or given up.
class Claim {
 public:
  explicit Claim(Audience rank) : rank_(std::move(rank)), ticket_(rank_.cluster->new_ticket()) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  ~Claim() {
    if (!fetched_) rank_.tell(Fetch{ticket_, false});
    rank_.cluster->forget(ticket_);
  }

  int64_t ticket() const { return ticket_; }

  void fetch() {
    if (!std::exchange(fetched_, true)) rank_.tell(Fetch{ticket_});
  }

  Bytes take() {
    fetch();
    return rank_.cluster->await(ticket_);
  }

 private:
  Audience rank_;
  int64_t ticket_;
  bool fetched_ = false;
};

class RemoteRing final : public ReadRing {
 public:
  RemoteRing(Audience ranks, const ReadPlan& plan) : ranks_(std::move(ranks)) { ranks_.tell(StartReading{plan}); }
  RemoteRing(const RemoteRing&) = delete;
  RemoteRing& operator=(const RemoteRing&) = delete;
  ~RemoteRing() override { ranks_.tell(StopReading{}); }

  void await(int64_t index) override { ranks_.tell(AwaitRead{index}); }
  void give_back(int64_t index) override { ranks_.tell(GiveBack{index}); }

 private:
  Audience ranks_;
};

class RemoteBackend final : public Backend {
 public:
  RemoteBackend(Audience ranks, const Target& target, bool shares_card)
      : all_(std::move(ranks)), selected_(all_), gpu_(target.is_gpu()) {
    all_.tell(Open{target.processors, shares_card});
  }
  RemoteBackend(const RemoteBackend&) = delete;
  RemoteBackend& operator=(const RemoteBackend&) = delete;
  ~RemoteBackend() override { all_.tell(Close{}); }

  int shards() const override { return all_.count; }
  void select(std::optional<int> shard) override { selected_ = shard ? all_.only(*shard) : all_; }

  std::byte* reserve(int64_t bytes) override {
    all_.tell(Reserve{bytes});
    return address_of(kArenaSegment);
  }

  bool commit(int64_t bytes) override {
    std::vector<int64_t> tickets;
    for (int shard = 0; shard < all_.count; ++shard) {
      all_.only(shard).tell(Commit{tickets.emplace_back(all_.cluster->new_ticket()), bytes});
    }
    bool everywhere = true;
    for (const int64_t ticket : tickets) everywhere &= Decoder(all_.cluster->await(ticket)).take<bool>();
    return everywhere;
  }

  void release(int64_t bytes) override {
    recorded_.clear();
    all_.tell(Release{bytes});
  }

  void run(const Op& op, std::span<std::byte> workspace) override {
    selected_.tell(Run{op, workspace.data(), std::ssize(workspace)});
  }

  void upload(std::byte* to, std::span<const std::byte> from) override {
    selected_.tell(Upload{to, {from.begin(), from.end()}});
  }

  std::future<Bytes> download(const std::byte* from, int64_t bytes) override {
    auto claim = std::make_shared<Claim>(selected_.only(0));
    selected_.only(0).tell(Download{claim->ticket(), const_cast<std::byte*>(from), bytes});
    if (!gpu_) claim->fetch();  // A CPU has the bytes at once, and would be late with them after its next ops.
    return std::async(std::launch::deferred, [claim] { return claim->take(); });
  }

  std::future<void> fence() override {
    std::vector<std::shared_ptr<Claim>> claims;
    for (int index = 0; index < selected_.count; ++index) {
      const Audience rank = selected_.only(index);
      rank.tell(Download{claims.emplace_back(std::make_shared<Claim>(rank))->ticket(), address_of(kArenaSegment), 1});
    }
    return std::async(std::launch::deferred, [claims] {
      for (const auto& claim : claims) claim->take();
    });
  }

  HostMemory host_memory(int64_t bytes) override {
    int64_t segment = kArenaSegment + 1;
    while (!segments_.insert(segment).second) ++segment;
    selected_.tell(Pin{segment, bytes});
    return {address_of(segment), [this, segment, ranks = selected_](std::byte* /*address*/) {
              ranks.tell(Unpin{segment});
              segments_.erase(segment);
            }};
  }

  std::unique_ptr<ReadRing> read_ahead(const ReadPlan& plan) override {
    return std::make_unique<RemoteRing>(selected_, plan);
  }

  void replay(int64_t key, const std::function<void()>& ops) override {
    if (!gpu_) return ops();
    if (recorded_.insert(key).second) {
      all_.tell(Record{});
      ops();
    }
    all_.tell(Replay{key});
  }

 private:
  const Audience all_;
  Audience selected_;
  bool gpu_;
  std::set<int64_t> segments_, recorded_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::shared_ptr<Cluster> cluster, int first_rank, int shards,
                                      const Target& target, bool shares_card) {
  return std::make_unique<RemoteBackend>(Audience{std::move(cluster), first_rank, shards}, target, shares_card);
}

}  // namespace onefit::remote
