#include "cache/layout.h"

#include <gtest/gtest.h>

#include <map>

namespace onefit {
namespace {

/// Five sliding layers to one with full attention.
std::vector<StateSpec> gemma_states(int layers, const Heads& sliding, const Heads& full) {
  std::vector<StateSpec> states;
  for (int layer = 0; layer < layers; ++layer) {
    states.emplace_back(PagedKv{layer % 6 == 5 ? full : sliding});
    states.emplace_back(NoState{});
  }
  return states;
}

TEST(CacheLayout, LikeLayersShareOnePage) {
  const CacheLayout layout(std::vector<StateSpec>(32, PagedKv{{32, 8, 128}}), DType::bf16);
  EXPECT_EQ(layout.page_bytes(), 2 * kMiB);
  EXPECT_EQ(layout.sequence_pages(1000, 512), pages_for(1000));
}

TEST(CacheLayout, GemmasLayersLieApartWithLittleWaste) {
  struct Case {
    std::vector<StateSpec> states;
    int64_t length, most_bytes;
  };
  for (const auto& [states, length, most_bytes] : {
           Case{gemma_states(62, {32, 16, 128, 1024}, {32, 16, 128}), 131072, 11 * kGiB},  // Gemma 3 27B
           Case{gemma_states(60, {32, 16, 256, 1024}, {32, 4, 512}), 32768, 4 * kGiB},     // Gemma 4 31B
           Case{gemma_states(24, {8, 2, 256, 512}, {8, 2, 512}), 32768, 540 * kMiB},       // E4B's layers with state
       }) {
    const CacheLayout layout(states, DType::bf16);
    EXPECT_LT(layout.sequence_pages(length) * layout.page_bytes(), most_bytes);

    std::map<int64_t, int64_t> ends;  // of each table's page, in elements
    int64_t elements = 0;
    for (size_t sublayer = 0; sublayer < states.size(); sublayer += 2) {
      const Heads& heads = std::get<PagedKv>(states[sublayer]).heads;
      int64_t& end = ends[layout.table_of(sublayer)];
      EXPECT_EQ(layout.table_of(sublayer) < layout.groups().front().width, heads.window == 0);
      EXPECT_EQ(layout.offset_of(sublayer), end);
      end += heads.page_size();
      elements += heads.page_size();
      EXPECT_LE(2 * end, layout.page_bytes());
    }
    EXPECT_LE(ends.size(), 16U);
    EXPECT_LT(layout.sequence_pages(1) * layout.page_bytes(), 2 * elements * 106 / 100);
  }
}

TEST(CacheLayout, FloatsOfRecurrentStateKeepTheirSizeAndWholeRows) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    const RecurrentState state{.elements = 24, .floats = 1000};
    const CacheLayout layout({state, PagedKv{{1, 1, 6}}, state}, dtype);
    EXPECT_EQ(layout.offset_of(2) * size_of(dtype), 4096 + kStateRowBytes);
    EXPECT_EQ(layout.page_bytes() % kStateRowBytes, 0);
    EXPECT_EQ(layout.state_pages(), ceil_div(2 * (4096 + kStateRowBytes), layout.page_bytes()));
  }
}

}  // namespace
}  // namespace onefit
