; The calls of _calls.py on rocSHMEM. Triton can neither call a function that returns nothing nor
; pick one thread of a block, so this does both. The calls that can fail are in rocshmem_guards.ll.
; Memory ordering is argued in shmem-gpu/src/kernels/ordering.cuh.

declare i32 @llvm.amdgcn.workitem.id.x()
declare void @llvm.amdgcn.s.barrier() convergent
declare i32 @rocshmem_my_pe()
declare i32 @rocshmem_n_pes()
declare void @rocshmem_putmem_wg(ptr, ptr, i64, i32) convergent
declare void @rocshmem_getmem_wg(ptr, ptr, i64, i32) convergent
declare void @rocshmem_getmem_nbi_wg(ptr, ptr, i64, i32) convergent
declare void @rocshmem_ulonglong_atomic_set(ptr, i64, i32)
declare void @rocshmem_ulonglong_atomic_add(ptr, i64, i32)
declare void @rocshmem_fence()
declare void @rocshmem_quiet()

define internal i1 @anyshmem_is_first() alwaysinline {
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %first = icmp eq i32 %thread, 0
  ret i1 %first
}

define void @anyshmem_vendor_signal(ptr %signal, i1 %adds, i64 %value, i32 %pe) #0 {
  br i1 %adds, label %add, label %set
add:
  call void @rocshmem_ulonglong_atomic_add(ptr %signal, i64 %value, i32 %pe)
  ret void
set:
  call void @rocshmem_ulonglong_atomic_set(ptr %signal, i64 %value, i32 %pe)
  ret void
}

define void @anyshmem_vendor_acquire(ptr %word) #0 {
  fence seq_cst
  ret void
}

; A fence, because a bare wait is spelled differently for each generation of GPU.
define i64 @anyshmem_device_release() #0 {
  fence release
  ret i64 0
}

define i64 @anyshmem_device_my_pe() #0 {
  %narrow = call i32 @rocshmem_my_pe()
  %wide = sext i32 %narrow to i64
  ret i64 %wide
}

define i64 @anyshmem_device_n_pes() #0 {
  %narrow = call i32 @rocshmem_n_pes()
  %wide = sext i32 %narrow to i64
  ret i64 %wide
}

define i64 @anyshmem_device_put(i64 %dst, i64 %src, i64 %bytes, i64 %pe) #0 {
  %dst_ptr = inttoptr i64 %dst to ptr
  %src_ptr = inttoptr i64 %src to ptr
  %pe32 = trunc i64 %pe to i32
  call void @rocshmem_putmem_wg(ptr %dst_ptr, ptr %src_ptr, i64 %bytes, i32 %pe32)
  ret i64 0
}

define i64 @anyshmem_device_get(i64 %dst, i64 %src, i64 %bytes, i64 %pe) #0 {
  %dst_ptr = inttoptr i64 %dst to ptr
  %src_ptr = inttoptr i64 %src to ptr
  %pe32 = trunc i64 %pe to i32
  call void @rocshmem_getmem_wg(ptr %dst_ptr, ptr %src_ptr, i64 %bytes, i32 %pe32)
  ret i64 0
}

define i64 @anyshmem_device_get_nbi(i64 %dst, i64 %src, i64 %bytes, i64 %pe) #0 {
  %dst_ptr = inttoptr i64 %dst to ptr
  %src_ptr = inttoptr i64 %src to ptr
  %pe32 = trunc i64 %pe to i32
  call void @rocshmem_getmem_nbi_wg(ptr %dst_ptr, ptr %src_ptr, i64 %bytes, i32 %pe32)
  ret i64 0
}

; rocSHMEM's own put-with-signal sends no signal with 0 bytes, and over GDA it loses data within a host.
define i64 @anyshmem_device_put_signal(i64 %dst, i64 %src, i64 %bytes, i64 %signal, i64 %adds, i64 %value, i64 %pe) #0 {
  %put = call i64 @anyshmem_device_put(i64 %dst, i64 %src, i64 %bytes, i64 %pe)
  %released = call i64 @anyshmem_device_release()
  call void @llvm.amdgcn.s.barrier()
  %fenced = call i64 @anyshmem_device_fence()
  %sent = call i64 @anyshmem_device_signal(i64 %signal, i64 %adds, i64 %value, i64 %pe)
  ret i64 0
}

; The memory fence orders the block's plain loads and stores too.
define i64 @anyshmem_device_signal(i64 %signal, i64 %adds, i64 %value, i64 %pe) #0 {
  %first = call i1 @anyshmem_is_first()
  br i1 %first, label %once, label %done
once:
  %signal_ptr = inttoptr i64 %signal to ptr
  %pe32 = trunc i64 %pe to i32
  fence seq_cst
  %is_add = trunc i64 %adds to i1
  call void @anyshmem_vendor_signal(ptr %signal_ptr, i1 %is_add, i64 %value, i32 %pe32)
  br label %done
done:
  ret i64 0
}

define i64 @anyshmem_device_fence() #0 {
  %first = call i1 @anyshmem_is_first()
  br i1 %first, label %once, label %done
once:
  call void @rocshmem_fence()
  br label %done
done:
  ret i64 0
}

define i64 @anyshmem_device_quiet() #0 {
  %first = call i1 @anyshmem_is_first()
  br i1 %first, label %once, label %done
once:
  call void @rocshmem_quiet()
  br label %done
done:
  ret i64 0
}

attributes #0 = { alwaysinline convergent }
