; The calls of _calls.py on NVSHMEM. Triton can neither call a function that returns nothing nor
; pick one thread of a block, so this does both. Comparisons arrive as 0 to 5 for == != > >= < <=.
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
declare void @nvshmem_uint_wait_until(ptr, i32, i32)
declare void @nvshmem_uint64_wait_until(ptr, i32, i64)
declare void @nvshmem_quiet()
declare void @nvshmemx_sync_all_block() convergent
declare void @nvshmemx_barrier_all_block() convergent

define internal i1 @anyshmem_is_first() alwaysinline {
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %first = icmp eq i32 %thread, 0
  ret i1 %first
}

; NVSHMEM has >= and <= the other way round.
define internal i32 @anyshmem_comparison(i64 %cmp) alwaysinline {
  %code = trunc i64 %cmp to i32
  %is_ge = icmp eq i32 %code, 3
  %is_le = icmp eq i32 %code, 5
  %unless_le = select i1 %is_ge, i32 5, i32 %code
  %theirs = select i1 %is_le, i32 3, i32 %unless_le
  ret i32 %theirs
}

; NVSHMEM's set is 9, and its add 10.
define internal i32 @anyshmem_signal_op(i64 %adds) alwaysinline {
  %step = trunc i64 %adds to i32
  %op = add i32 %step, 9
  ret i32 %op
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

; The memory fences here and in the waits order the block's plain loads and stores too.
define i64 @anyshmem_device_signal(i64 %signal, i64 %adds, i64 %value, i64 %pe) #0 {
  %first = call i1 @anyshmem_is_first()
  br i1 %first, label %once, label %done
once:
  %signal_ptr = inttoptr i64 %signal to ptr
  %pe32 = trunc i64 %pe to i32
  call void @llvm.nvvm.membar.sys()
  %op = call i32 @anyshmem_signal_op(i64 %adds)
  call void @nvshmemx_signal_op(ptr %signal_ptr, i64 %value, i32 %op, i32 %pe32)
  br label %done
done:
  ret i64 0
}

define i64 @anyshmem_device_wait32(i64 %word, i64 %cmp, i64 %value) #0 {
  %first = call i1 @anyshmem_is_first()
  br i1 %first, label %once, label %done
once:
  %word_ptr = inttoptr i64 %word to ptr
  %theirs = call i32 @anyshmem_comparison(i64 %cmp)
  %value32 = trunc i64 %value to i32
  call void @nvshmem_uint_wait_until(ptr %word_ptr, i32 %theirs, i32 %value32)
  call void @llvm.nvvm.membar.sys()
  br label %done
done:
  ret i64 0
}

define i64 @anyshmem_device_wait64(i64 %word, i64 %cmp, i64 %value) #0 {
  %first = call i1 @anyshmem_is_first()
  br i1 %first, label %once, label %done
once:
  %word_ptr = inttoptr i64 %word to ptr
  %theirs = call i32 @anyshmem_comparison(i64 %cmp)
  call void @nvshmem_uint64_wait_until(ptr %word_ptr, i32 %theirs, i64 %value)
  call void @llvm.nvvm.membar.sys()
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

define i64 @anyshmem_device_sync() #0 {
  call void @llvm.nvvm.membar.sys()
  call void @nvshmemx_sync_all_block()
  call void @llvm.nvvm.membar.sys()
  ret i64 0
}

define i64 @anyshmem_device_barrier() #0 {
  call void @nvshmemx_barrier_all_block()
  call void @llvm.nvvm.membar.sys()
  ret i64 0
}

attributes #0 = { alwaysinline convergent }
