#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace onefit {

enum class DType : uint8_t { f32, bf16, f16, i32, i16, u8, e4m3, count };

struct DTypeTraits {
  DType dtype;
  int64_t size;      ///< In bytes.
  const char* name;  ///< As PyTorch spells it.
  const char* safetensors_name;
  bool is_float;  ///< Whether ops compute in it and convert it. FP8 codes mean nothing without their scales.
};

inline constexpr std::array kDTypes{
    DTypeTraits{.dtype = DType::f32, .size = 4, .name = "float32", .safetensors_name = "F32", .is_float = true},
    DTypeTraits{.dtype = DType::bf16, .size = 2, .name = "bfloat16", .safetensors_name = "BF16", .is_float = true},
    DTypeTraits{.dtype = DType::f16, .size = 2, .name = "float16", .safetensors_name = "F16", .is_float = true},
    DTypeTraits{.dtype = DType::i32, .size = 4, .name = "int32", .safetensors_name = "I32", .is_float = false},
    DTypeTraits{.dtype = DType::i16, .size = 2, .name = "int16", .safetensors_name = "I16", .is_float = false},
    DTypeTraits{.dtype = DType::u8, .size = 1, .name = "uint8", .safetensors_name = "U8", .is_float = false},
    DTypeTraits{
        .dtype = DType::e4m3, .size = 1, .name = "float8_e4m3fn", .safetensors_name = "F8_E4M3", .is_float = false},
};

static_assert(
    [] {
      for (size_t row = 0; row < kDTypes.size(); ++row) {
        if (kDTypes[row].dtype != static_cast<DType>(row)) return false;
      }
      return kDTypes.size() == static_cast<size_t>(DType::count);
    }(),
    "kDTypes needs a row for each dtype, in their order");

constexpr const DTypeTraits& traits_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }
constexpr int64_t size_of(DType dtype) { return traits_of(dtype).size; }
constexpr const char* name_of(DType dtype) { return traits_of(dtype).name; }
constexpr bool is_float(DType dtype) { return traits_of(dtype).is_float; }

/// bf16 or fp16, which tensor cores take.
constexpr bool is_half_precision(DType dtype) { return is_float(dtype) && size_of(dtype) == 2; }

}  // namespace onefit
