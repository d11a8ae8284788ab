// What must come before rocSHMEM's header, in place of the host's C library and MPI.
#pragma once

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;

// Some hiprtcs have these as `long long`. rocSHMEM's bitcode has `long` in its mangled names.
typedef long anyshmem_int64;
typedef unsigned long anyshmem_uint64;
#define int64_t anyshmem_int64
#define uint64_t anyshmem_uint64

typedef void* MPI_Comm;
#define MPI_COMM_WORLD nullptr
