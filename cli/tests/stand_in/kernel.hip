// The GPU code of the stand-in archive. It needs no HIP header.
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, struct ihipStream_t*);

__attribute__((global)) void rocshmem_quiet_kernel(int* word) { *word = 1; }
