// The kernels of headers.rs.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <hip/hip_fp8.h>
#include <stdio.h>

#include <algorithm>
#include <anyshmem.cuh>
#include <array>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>

#define KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__)

KERNEL(narrow, const float* values, __half* halves, __nv_bfloat16* brains, float* widened, size_t len) {
  for (size_t i = 0; i < len; i++) {
    widened[2 * i] = halves[i] = __float2half(values[i]);
    widened[2 * i + 1] = brains[i] = __float2bfloat16_rn(values[i]);
  }
}

// Each code of a positive number lies above the one before, and a tie goes to the even one.
template <class T> __device__ void check_fp8(int last, float least, float largest) {
  auto value = [](int code) { T number; number.__x = code; return float(number); };
  assert(value(1) == least && value(last) == largest && T(1e9f).__x == last && T(-INFINITY).__x == (last | 128));
  for (int code = 0; code < last; code++) {
    const float low = value(code), high = value(code + 1), tie = (low + high) / 2;
    assert(low < high && T(low).__x == code && T(tie).__x == code + code % 2 && T(tie * 1.001f).__x == code + 1);
  }
  assert(std::isnan(float(T(NAN))));
}

KERNEL(calculate, uint32_t* passed) {
  check_fp8<__nv_fp8_e4m3>(126, 0x1p-9f, 448), check_fp8<__nv_fp8_e5m2>(123, 0x1p-16f, 57344);
  check_fp8<__hip_fp8_e4m3_fnuz>(127, 0x1p-10f, 240), check_fp8<__hip_fp8_e5m2_fnuz>(127, 0x1p-17f, 57344);
  assert(__nv_fp8_e4m3(-0.0f).__x == 128 && __hip_fp8_e4m3_fnuz(-0.0f).__x == 0);
  assert(__nv_cvt_float_to_fp8(500, __NV_NOSAT, __NV_E4M3) == 127 && __nv_cvt_float_to_fp8(1e9, __NV_NOSAT, __NV_E5M2) == 124);
  assert(__nv_cvt_float2_to_fp8x2({1, -2}, __NV_SATFINITE, __NV_E4M3) == 0xc038);
  assert(float4(__nv_fp8x4_e5m2(make_float4(1, 2, 3, 9))).w == 8);

  half sum = 2048;
  sum += half(1);
  assert(sum == half(2048) && __half2float(__hfma(half(3), half(683), -sum)) == 1 && __hlt(-sum, __habs(-sum)));
  const nv_bfloat162 pair = __hadd2(__floats2bfloat162_rn(256, 1), __float2bfloat162_rn(3));
  assert(__bfloat1622float2(pair).x == 260 && __high2float(pair * pair) == 16 && __shfl_sync(1, pair, 0).y == pair.y);

  static_assert(std::is_same_v<std::int64_t, long long> && std::numeric_limits<int>::max() == INT32_MAX && INT_MAX > 0);
  std::array<float, 3> floats = {FLT_MAX, std::sqrt(4.0f), std::clamp(7.0f, 0.0f, 3.0f)};
  std::swap(floats[0], floats[2]);
  const auto [least, most] = std::make_tuple(std::min(floats[0], floats[1]), std::max(floats[1], floats[2]));
  *passed = least == 2 && most == FLT_MAX;
}
