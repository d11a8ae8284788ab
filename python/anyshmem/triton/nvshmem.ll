; The calls of _calls.py on NVSHMEM. Triton can neither call a function that returns nothing nor
; pick one thread of a block, so this does both. The calls that can fail are in nvshmem_guards.ll.
; Memory ordering is argued in shmem-gpu/src/kernels/ordering.cuh.

declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare void @llvm.nvvm.membar.sys()
declare i32 @nvshmem_my_pe()
declare i32 @nvshmem_n_pes()
declare void @nvshmemx_putmem_block(ptr, ptr, i64, i32) convergent
declare void @nvshmemx_getmem_block(ptr, ptr, i64, i32) convergent
declare void @nvshmemx_getmem_nbi_block(ptr, ptr, i64, i32) convergent
declare void @nvshmemx_putmem_signal_block(ptr, ptr, i64, ptr, i64, i32, i32) convergent
declare void @nvshmemx_signal_op(ptr, i64, i32, i32)
declare i32 @nvshmem_uint_test(ptr, i32, i32)
declare void @nvshmem_quiet()

define internal i1 @anyshmem_is_first() alwaysinline {
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %first = icmp eq i32 %thread, 0
  ret i1 %first
}

; NVSHMEM's set is 9, and its add 10.
define internal i32 @anyshmem_signal_op(i64 %adds) alwaysinline {
  %step = trunc i64 %adds to i32
  %op = add i32 %step, 9
  ret i32 %op
}

define void @anyshmem_vendor_signal(ptr %signal, i1 %adds, i64 %value, i32 %pe) #0 {
  %wide = zext i1 %adds to i64
  %op = call i32 @anyshmem_signal_op(i64 %wide)
  call void @nvshmemx_signal_op(ptr %signal, i64 %value, i32 %op, i32 %pe)
  ret void
}

; A test that succeeds, as this one for >= 0 must, flushes what the network has written to the GPU.
define void @anyshmem_vendor_acquire(ptr %word) #0 {
  %is_met = call i32 @nvshmem_uint_test(ptr %word, i32 5, i32 0)
  ret void
}

define i64 @anyshmem_device_release() #0 {
  ret i64 0
}

define i64 @anyshmem_device_my_pe() #0 {
  %narrow = call i32 @nvshmem_my_pe()
  %wide = sext i32 %narrow to i64
  ret i64 %wide
}

define i64 @anyshmem_device_n_pes() #0 {
  %narrow = call i32 @nvshmem_n_pes()
  %wide = sext i32 %narrow to i64
  ret i64 %wide
}

define i64 @anyshmem_device_put(i64 %dst, i64 %src, i64 %bytes, i64 %pe) #0 {
  %dst_ptr = inttoptr i64 %dst to ptr
  %src_ptr = inttoptr i64 %src to ptr
  %pe32 = trunc i64 %pe to i32
  call void @nvshmemx_putmem_block(ptr %dst_ptr, ptr %src_ptr, i64 %bytes, i32 %pe32)
  ret i64 0
}

define i64 @anyshmem_device_get(i64 %dst, i64 %src, i64 %bytes, i64 %pe) #0 {
  %dst_ptr = inttoptr i64 %dst to ptr
  %src_ptr = inttoptr i64 %src to ptr
  %pe32 = trunc i64 %pe to i32
  call void @nvshmemx_getmem_block(ptr %dst_ptr, ptr %src_ptr, i64 %bytes, i32 %pe32)
  ret i64 0
}

define i64 @anyshmem_device_get_nbi(i64 %dst, i64 %src, i64 %bytes, i64 %pe) #0 {
  %dst_ptr = inttoptr i64 %dst to ptr
  %src_ptr = inttoptr i64 %src to ptr
  %pe32 = trunc i64 %pe to i32
  call void @nvshmemx_getmem_nbi_block(ptr %dst_ptr, ptr %src_ptr, i64 %bytes, i32 %pe32)
  ret i64 0
}

define i64 @anyshmem_device_put_signal(i64 %dst, i64 %src, i64 %bytes, i64 %signal, i64 %adds, i64 %value, i64 %pe) #0 {
  %dst_ptr = inttoptr i64 %dst to ptr
  %src_ptr = inttoptr i64 %src to ptr
  %signal_ptr = inttoptr i64 %signal to ptr
  %pe32 = trunc i64 %pe to i32
  %op = call i32 @anyshmem_signal_op(i64 %adds)
  call void @nvshmemx_putmem_signal_block(
      ptr %dst_ptr, ptr %src_ptr, i64 %bytes, ptr %signal_ptr, i64 %value, i32 %op, i32 %pe32)
  ret i64 0
}

; The memory fence orders the block's plain loads and stores too.
define i64 @anyshmem_device_signal(i64 %signal, i64 %adds, i64 %value, i64 %pe) #0 {
  %first = call i1 @anyshmem_is_first()
  br i1 %first, label %once, label %done
once:
  %signal_ptr = inttoptr i64 %signal to ptr
  %pe32 = trunc i64 %pe to i32
  call void @llvm.nvvm.membar.sys()
  %is_add = trunc i64 %adds to i1
  call void @anyshmem_vendor_signal(ptr %signal_ptr, i1 %is_add, i64 %value, i32 %pe32)
  br label %done
done:
  ret i64 0
}

define i64 @anyshmem_device_fence() #0 {
  %landed = call i64 @anyshmem_device_quiet()
  ret i64 0
}

define i64 @anyshmem_device_quiet() #0 {
  %first = call i1 @anyshmem_is_first()
  br i1 %first, label %once, label %done
once:
  call void @nvshmem_quiet()
  br label %done
done:
  ret i64 0
}

attributes #0 = { alwaysinline convergent }
