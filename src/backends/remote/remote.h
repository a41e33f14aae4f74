#pragma once

#include "backends/remote/cluster.h"

namespace onefit::remote {

/// The `shards` ranks from `first_rank` on as one back end: each of them runs every op, unless one is selected. It
/// waits for nothing until it is used, which needs those of all other replicas to be made too.
std::unique_ptr<Backend> make_backend(std::shared_ptr<Cluster> cluster, int first_rank, int shards,
                                      const Target& target, bool shares_card);

}  // namespace onefit::remote
