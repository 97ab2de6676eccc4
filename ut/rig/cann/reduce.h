// HCCL's dtypes and reductions.
#pragma once

#include <cstddef>

// HcclDataType and HcclReduceOp, as far as an Atlas A2 or A3 has them.
enum Dtype { INT8, INT16, INT32, FP16, FP32, INT64, UINT64, UINT8, UINT16, UINT32, FP64, BF16, DTYPE_COUNT };
enum Reduction { SUM, PRODUCT, MAXIMUM, MINIMUM };

constexpr size_t ITEM_SIZES[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};
constexpr const char* DTYPE_NAMES[] = {"int8",   "int16", "int32",  "float16", "float32", "int64",
                                       "uint64", "uint8", "uint16", "uint32",  "float64", "bfloat16"};

bool can_reduce(Dtype dtype, Reduction reduction);
// Combines each element of `part` into that of `total`.
void reduce(void* total, const void* part, size_t count, Dtype dtype, Reduction reduction);
