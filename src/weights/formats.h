// The list of quantised formats, and all that other layers may ask of one without knowing which it is.
#pragma once

#include <map>
#include <variant>

#include "weights/bnb4.h"
#include "weights/fp8.h"
#include "weights/int4.h"
#include "weights/mxfp4.h"

namespace onefit {

/// How one matrix is quantised. With `name` for "MODULE.weight", each format has:
///
///   declared(scheme)                        none if the scheme is another's; refuses one of its own that is not built
///   is_stored(index, name)                  whether the files hold the weight so, by names and dtypes alone
///   stored(index, name, declared, sibling)  how they do; the config's format and a stacked one's may both be null
///   stored_shape(index, name)               its [rows, cols], unless it is a stack of experts
///   stored_suffixes()                       what follows "MODULE." in the names of the tensors that it accounts for
///   describe(), to_config(skipped, dtype), check_shard(name, cols, shards)    see below
///
/// A scheme is a whole `quantization_config` or, for compressed-tensors, one of its `config_groups`, together with
/// "quant_method" and "format".
using Format = std::variant<Bnb4Format, Int4Format, Mxfp4Format, Fp8Format>;

constexpr const char* kReadFormatsText =
    "bitsandbytes' four bits, AWQ, GPTQ, MXFP4, FP8, compressed-tensors' W4A16 and FP8";

/// By the name of the module. Those that it lacks are dense.
using Formats = std::map<std::string, Format>;

/// As users spell them: the option that keeps modules dense, and the quantisation to offer when memory is short.
constexpr const char* kSkipModulesOption = "llm_int8_skip_modules";
constexpr const char* kLeastQuantizationText =
    R"(BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True))";
inline QuantizationOptions least_quantization() { return {.double_quant = true}; }

/// For quantising while loading.
Format format_for(const QuantizationOptions& options);

/// What a model's config says of its files. They alone decide the format of each tensor.
struct DeclaredQuantization {
  std::vector<Format> formats;                           ///< At least one. The first stands for files that are absent.
  std::optional<std::vector<std::string>> skip_modules;  ///< As in `QuantizationOptions`.
};

/// Refuses a `quantization_config` with a scheme that is not read.
std::optional<DeclaredQuantization> declared_quantization(const JsonFile& config);

/// By the names and dtypes of the tensors alone.
bool is_stored_quantized(const TensorIndex& index, const std::string& name);

/// The tensors that stand for the weight, its codes first. None if the files hold it dense.
std::vector<const StoredTensor*> stored_parts(const TensorIndex& index, const std::string& name);

/// The name of the quantised weight that has the tensor among its parts, if there is one.
std::optional<std::string> quantized_weight_of(const TensorIndex& index, const std::string& tensor_name);

/// None if the files hold the weight dense. It must be able to share a kernel with `sibling`, which may be null.
std::optional<Format> stored_format(const TensorIndex& index, const std::string& name,
                                    const std::optional<DeclaredQuantization>& declared, const Format* sibling);

std::string describe(const Format& format);

/// transformers' `quantization_config`.
Json to_config(const Format& format, const std::vector<std::string>& skipped, std::optional<DType> compute_dtype);

/// Refuses a shard's matrix of so many columns if the format cannot be cut there.
void check_shard(const Format& format, const std::string& name, int64_t cols, int shards);

template <class>
struct WeightsOf;

template <class... Each>
struct WeightsOf<std::variant<Each...>> {
  using Variant = std::variant<typename Each::Weight...>;
};

/// A quantised matrix in memory. A struct, so that headers can declare it. Each format's class has:
///
///   set_constants(device)                 uploads what no file holds
///   dequantize(device, out, first_row)    some rows; this alone lets the format train and generate
///   attach(op)                            adds itself to a `FusedLinear`, if a kernel can read it
///   as_experts(experts)                   itself as the matrices of so many experts, for the grouped GEMMs
///   row_range(first, rows)                optional: a view, for files that hold each expert as a matrix of its own
///   row_step(), scratch_bytes(named)      the rows that `quantize` takes together, and the memory of a `Destination`
///   quantize(to, rows, first_row)         dense rows, which come in order
///   check_stored(index, named)            throws unless the files match; false if they hold it dense
///   add_chunks(to, index, chunks)         what reads it from the files; false likewise
///   to_stored(device, name, dtype)        the tensors that stand for it in a file
struct Quantized : WeightsOf<Format>::Variant {
  /// Takes the memory of one of so many shards.
  Quantized(Arena& arena, const Format& format, int64_t rows, int64_t cols, int shards);

  explicit Quantized(const variant& own) : variant(own) {}

  template <class Visitor>
  decltype(auto) visit(const Visitor& visitor) const {
    return std::visit(visitor, static_cast<const variant&>(*this));
  }
};

}  // namespace onefit
