namespace anyshmem { namespace primitives = detail::gpu; }

// A signal vouches for the block's work before any barrier, the program's own included. On AMD that takes
// a wait in every wave, as ordering.cuh explains.
#if defined(__HIPCC_RTC__) || defined(__HIP__)
ANYSHMEM_CALL void anyshmem_syncthreads() { anyshmem::detail::block_barrier(); }
ANYSHMEM_CALL int anyshmem_syncthreads_or(int vote) { return anyshmem::detail::block_any(vote); }
ANYSHMEM_CALL int anyshmem_syncthreads_and(int vote) { return !anyshmem::detail::block_any(!vote); }
ANYSHMEM_CALL int anyshmem_syncthreads_count(int vote) { return anyshmem::detail::await_accesses(), __syncthreads_count(vote); }
ANYSHMEM_CALL void anyshmem_threadfence_system() { anyshmem::detail::system_fence(); }
#define __syncthreads anyshmem_syncthreads
#define __syncthreads_or anyshmem_syncthreads_or
#define __syncthreads_and anyshmem_syncthreads_and
#define __syncthreads_count anyshmem_syncthreads_count
#define __threadfence_system anyshmem_threadfence_system
#endif
