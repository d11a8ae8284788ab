// The part of rocSHMEM's host interface that the backend uses. No package that CI can install holds
// AMD's own headers, so bindgen and the tests' stand-in both read this one.
//
// Types and constants were compared with projects/rocshmem/include/rocshmem/rocshmem_common.hpp of
// ROCm/rocm-systems at 164649a42c8ec3b98f23518be3c5ba7426ac7094. `symbols.txt` has the mangled names.
#pragma once

#include <array>
#include <stddef.h>
#include <stdint.h>

typedef struct ihipStream_t* hipStream_t;
typedef struct ihipModule_t* hipModule_t;

namespace rocshmem {

enum ROCSHMEM_SIGNAL_OPS { ROCSHMEM_SIGNAL_SET, ROCSHMEM_SIGNAL_ADD };
constexpr unsigned int ROCSHMEM_INIT_WITH_UNIQUEID = 1;

typedef uint64_t* rocshmem_team_t;
typedef struct { int num_contexts; } rocshmem_team_config_t;
typedef struct rocshmem_ctx { void* ctx_opaque; void* team_opaque; } rocshmem_ctx_t;
using rocshmem_uniqueid_t = std::array<uint8_t, 128>;
struct rocshmem_init_attr_t { int32_t rank; int32_t nranks; rocshmem_uniqueid_t uid; void* mpi_comm; };

// Null until the start. The world's team moved into `host` in 3.4.
extern rocshmem_team_t ROCSHMEM_TEAM_WORLD;
namespace host { extern rocshmem_team_t ROCSHMEM_TEAM_WORLD; }
// Exported, though only src/rocshmem.cpp declares it.
extern rocshmem_ctx_t ROCSHMEM_HOST_CTX_DEFAULT;

void rocshmem_vendor_get_version_info(int* major, int* minor, int* patch);
int rocshmem_get_uniqueid(rocshmem_uniqueid_t* uid);
int rocshmem_set_attr_uniqueid_args(int rank, int nranks, rocshmem_uniqueid_t* uid, rocshmem_init_attr_t* attr);
int rocshmem_init_attr(unsigned int flags, rocshmem_init_attr_t* attr);
void rocshmem_finalize();
int rocshmem_hipmodule_init(hipModule_t module, hipStream_t stream);
int rocshmem_my_pe();
int rocshmem_n_pes();

void* rocshmem_align(size_t alignment, size_t size);
void* rocshmem_ptr(const void* dest, int pe);
void rocshmem_barrier_all();
int rocshmem_team_split_strided(rocshmem_team_t parent, int start, int stride, int size,
                                const rocshmem_team_config_t* config, long config_mask, rocshmem_team_t* new_team);

void rocshmem_putmem_on_stream(void* dest, const void* source, size_t nelems, int pe, hipStream_t stream);
void rocshmem_getmem_on_stream(void* dest, const void* source, size_t nelems, int pe, hipStream_t stream);
void rocshmem_putmem_signal_on_stream(void* dest, const void* source, size_t nelems, uint64_t* sig_addr,
                                      uint64_t signal, int sig_op, int pe, hipStream_t stream);
void rocshmem_quiet_on_stream(hipStream_t stream);
void rocshmem_barrier_all_on_stream(hipStream_t stream);
void rocshmem_barrier_on_stream(rocshmem_team_t team, hipStream_t stream);
void rocshmem_broadcastmem_on_stream(rocshmem_team_t team, void* dest, const void* source, size_t nelems,
                                     int pe_root, hipStream_t stream);
void rocshmem_alltoallmem_on_stream(rocshmem_team_t team, void* dest, const void* source, size_t size,
                                    hipStream_t stream);

#define REDUCTION(T, OP)                                                                              \
  int rocshmem_ctx_##T##_##OP##_reduce_on_stream(rocshmem_ctx_t ctx, rocshmem_team_t team, T* dest, \
                                                 const T* source, int nreduce, hipStream_t stream)
#define INTEGER_REDUCTIONS(T)                                                         \
  REDUCTION(T, sum); REDUCTION(T, prod); REDUCTION(T, min); REDUCTION(T, max); \
  REDUCTION(T, and); REDUCTION(T, or); REDUCTION(T, xor)
INTEGER_REDUCTIONS(int);
INTEGER_REDUCTIONS(long);
REDUCTION(float, sum);
REDUCTION(float, prod);
REDUCTION(double, sum);
REDUCTION(double, prod);

}  // namespace rocshmem
