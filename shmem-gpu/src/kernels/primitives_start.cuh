// A run-time compiler has no standard headers. These types agree with those of its own libraries.
#pragma once

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
#ifndef uint64_t
typedef long long int64_t;
typedef unsigned long long uint64_t;
#endif

#define ANYSHMEM_CALL __device__ inline __attribute__((always_inline))
