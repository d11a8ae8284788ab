// What must come before NVSHMEM's headers.

#include <cuda/std/cstdint>
#include <cuda/std/type_traits>

// Release 3.4 uses these, though NVRTC has only libcu++.
namespace std {
using cuda::std::is_floating_point;
using cuda::std::is_integral;
using cuda::std::is_same;
using cuda::std::is_signed;
using cuda::std::is_unsigned;
// A program expects these of <cstdint>.
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::size_t;
}  // namespace std
