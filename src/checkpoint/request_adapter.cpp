#include "checkpoint/request_adapter.h"

#include <fcntl.h>

#include <atomic>

#include "checkpoint/adapters.h"
#include "checkpoint/load.h"
#include "checkpoint/stream.h"
#include "model/adapter.h"
#include "model/state_dict.h"
#include "model/views.h"

namespace onefit {
namespace {

int64_t next_id() {
  static std::atomic<int64_t> last = 0;
  return ++last;
}

/// A file that has gone has the least time.
fs::file_time_type written_at(const TensorIndex& index) {
  std::error_code ignored;
  return fs::last_write_time(index.tensors.begin()->second.file, ignored);
}

/// Other requests' rows multiply B by zero, and so would catch an infinity or a NaN from it.
void require_finite(const StoredTensor& stored) {
  const int64_t halves = size_of(stored.dtype.value()) / 2;
  // 2^24 stays finite under any scale.
  const int too_large = stored.dtype == DType::f16 ? 0x7C00 : 0x4B80;
  const File file(stored.file, O_RDONLY);
  const int64_t cols = stored.shape[1];
  const int64_t each = std::max<int64_t>(1, kStreamBytes / (cols * halves * 2));
  std::vector<uint16_t> bits;
  for (int64_t first = 0; first < stored.shape[0]; first += each) {
    const int64_t rows = std::min(each, stored.shape[0] - first);
    bits.resize(rows * cols * halves);
    stored.region(false).part(first, rows, 0, cols).read(file, reinterpret_cast<std::byte*>(bits.data()));
    for (int64_t high = halves - 1; high < std::ssize(bits); high += halves) {
      if ((bits[high] & 0x7FFF) >= too_large)
        fail(stored.where(), " holds NaN or a huge value. Its training diverged.");
    }
  }
}

}  // namespace

Adapter::Adapter(const Model& model, const fs::path& folder, const std::vector<TensorEntry>& entries)
    : id(next_id()), spec(read_adapter(model.spec(), folder, entries)), notes(spec.notes()) {
  require(!spec.options.use_dora, folder.string(),
          " has use_dora, which a request cannot bring. Open that folder as the model, or merge it.");
  require(spec.biases.empty(), folder.string(), " has bias=\"", spec.options.bias,
          "\", and a request cannot bring trained biases. Open that folder as the model, or merge it.");
  require(
      spec.tokens.empty() && !spec.modules.contains(model.spec().embedding().name()), folder.string(),
      " has trainable_token_indices or LoRA on the embedding, which a request cannot bring. Open that folder as the ",
      "model, or merge it.");
  for (const auto& [name, shape] : spec.modules) {
    const int64_t most = model.config().slots.rank * (name.ends_with("experts.gate_up_proj") ? 2 : 1);
    require(shape.rank <= most, folder.string(), " has rank ", shape.rank, " on ", name, ", but the slots have ", most,
            ". Raise max_lora_rank.");
  }
  Arena imagined = Arena::imagined();
  index_ = index_adapter(model.spec(), slot_tensors(with_own_modules(model, spec.whole, imagined), spec, 0), folder,
                         entries);
  whole_bytes = imagined.top();
  written_ = written_at(index_);
  for (const auto& [name, stored] : index_.tensors) {
    if (name.ends_with(".lora_B.weight")) require_finite(stored);
  }
}

const std::vector<std::string>& notes_of(const Adapter& adapter) { return adapter.notes; }

void Adapter::load(Device& device, const Model& model, int slot) const {
  clear_slot(model, slot);
  try {
    if (written_at(index_) == written_) load_tensors(device, index_, slot_tensors(model, spec, slot));
  } catch (const Error&) {
    clear_slot(model, slot);  // of what overflowed in fp16, which other requests would catch
    throw;
  }
  if (written_at(index_) == written_) return;
  clear_slot(model, slot);
  fail(index_.origin, " has changed or gone since it was opened.");
}

}  // namespace onefit
