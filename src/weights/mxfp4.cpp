#include "weights/mxfp4.h"

#include "base/json.h"
#include "ops/codebooks.h"
#include "ops/ops.h"
#include "weights/dense.h"

namespace onefit {
namespace {

constexpr int kBlock = 32;

Shape scales_shape(const NamedTensor& named) {
  return {named.experts, named.whole_rows() / named.experts, named.tensor.cols / kBlock};
}

Shape blocks_shape(const NamedTensor& named) {
  Shape shape = scales_shape(named);
  shape.push_back(kBlock / 2);
  return shape;
}

/// For `quantize`: a codebook, and the scales of a chunk.
std::pair<Tensor, Tensor> take_scratch(Arena& arena, const NamedTensor& named) {
  const int64_t elements = std::max(named.tensor.cols, kMostChunkBytes / size_of(DType::f32));
  const Tensor codebook = arena.take(Purpose::staging, DType::f32, 1, 16);
  return {codebook, arena.take(Purpose::staging, DType::f32, 1, elements / kBlock)};
}

}  // namespace

std::optional<Mxfp4Format> Mxfp4Format::declared(const JsonFile& scheme) {
  return scheme.get<std::string>("quant_method", "") == "mxfp4" ? std::optional(Mxfp4Format{}) : std::nullopt;
}

bool Mxfp4Format::is_stored(const TensorIndex& index, const std::string& name) {
  return index.find(name + "_blocks") != nullptr;
}

Json Mxfp4Format::to_config(const std::vector<std::string>& skipped, std::optional<DType> /*compute_dtype*/) {
  return {{"quant_method", "mxfp4"}, {"modules_to_not_convert", skipped}};
}

Mxfp4Weight::Mxfp4Weight(Arena& arena, const Mxfp4Format& /*format*/, int64_t rows, int64_t cols, int /*shards*/)
    : codes_(arena.take(Purpose::weights, DType::u8, rows, cols / 2)),
      scales_(arena.take(Purpose::weights, DType::u8, rows, cols / kBlock)) {
  require(cols % kBlock == 0, "MXFP4 needs widths that are multiples of ", kBlock, ", not ", cols, ".");
}

ExpertMatrices Mxfp4Weight::as_experts(int64_t experts) const {
  return {.rows = codes_.rows / experts,
          .cols = 2 * codes_.cols,
          .values = by_expert(codes_, experts),
          .format = ExpertFormat::mxfp4,
          .scales = by_expert(scales_, experts),
          .block_cols = kBlock};
}

void Mxfp4Weight::dequantize(Device& device, const Tensor& out, int64_t first_row) const {
  const ExpertMatrices rows{.rows = out.rows,
                            .cols = out.cols,
                            .values = by_expert(codes_.row_range(first_row, out.rows), 1),
                            .format = ExpertFormat::mxfp4,
                            .scales = by_expert(scales_.row_range(first_row, out.rows), 1),
                            .block_cols = kBlock};
  device.run(DequantizeExperts{out, rows});
}

int64_t Mxfp4Weight::scratch_bytes(const NamedTensor& named) {
  Arena imagined = Arena::imagined();
  take_scratch(imagined, named);
  return imagined.top();
}

void Mxfp4Weight::quantize(const Destination& to, const Tensor& rows, int64_t first_row) const {
  constexpr uint8_t kScale = 127 - 7;  // for a deviation of about 0.02
  Arena scratch(to.scratch.data, to.scratch.bytes());
  const auto [codebook, scales] = take_scratch(scratch, to.named);
  if (first_row == 0) {
    to.device.upload(codebook, fp4_codebook());
    to.device.run(Fill{scales_, kScale});
  }
  // bitsandbytes' FP4 has its sign in the same bit, so its codes are as good as any.
  to.device.run(Bnb4Quantize{by_expert(codes_.row_range(first_row, rows.rows), 1),
                             scales.view(0, 1, rows.count() / kBlock), rows, codebook, kBlock});
}

bool Mxfp4Weight::check_stored(const TensorIndex& index, const NamedTensor& named) {
  for (const auto& [suffix, shape] : {std::pair{"_blocks", blocks_shape(named)}, {"_scales", scales_shape(named)}}) {
    const StoredTensor& stored = index.at(named.name + suffix);
    require(stored.dtype == DType::u8 && stored.is_dense() && stored.shape == shape, stored.where(), " must be [",
            join(shape), "] of U8, not [", join(stored.shape), "] of ", stored.type, ".");
  }
  return true;
}

bool Mxfp4Weight::add_chunks(const Destination& to, const TensorIndex& index, std::vector<Chunk>& chunks) const {
  const int64_t first_row = to.named.blocks(to.shard)[0].rows.whole;
  for (const auto& [suffix, tensor] : {std::pair{"_blocks", codes_}, {"_scales", scales_}}) {
    StoredTensor own = index.at(to.named.name + suffix);
    own.offset += first_row * tensor.cols;
    add_raw_chunks(to.device, own, tensor, chunks);
  }
  return true;
}

std::vector<RawTensor> Mxfp4Weight::to_stored(const NamedTensor& named) const {
  return {{{named.name + "_blocks", DType::u8, blocks_shape(named)}, codes_},
          {{named.name + "_scales", DType::u8, scales_shape(named)}, scales_}};
}

}  // namespace onefit
