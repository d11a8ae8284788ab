//! Kernels of a job that lacks some atomics. Only NVSHMEM has such jobs, and its stand-in runs no
//! kernel, so here a kernel lowers the word of its context that the host would.

use anyshmem::{Grid, Pe, Result};

use crate::machine::*;

const SOURCE: &str = r#"#include <anyshmem.cuh>
using namespace anyshmem;

extern "C" __global__ void update(uint64_t* word, uint64_t atomics, uint64_t count) {
  detail::anyshmem_context.atomics = atomics;
  int right = (my_pe() + 1) % n_pes();
  for (uint64_t round = 1; round <= 5; round++) {
    signal_set(word, round, right);
    barrier_block();
    if (*(volatile uint64_t*)word != round) return;
    sync_block();
  }
  if (count > 0) signal_add(word, 10, right);
  if (count > 1) atomic_add(word, 100, right);
  if (count > 2) atomic_fetch_add(word, 1000, right);
  barrier_block();
}"#;

/// The word after the first `count` of the kernel's adds.
fn update(pe: &Pe, atomics: u64, count: u64) -> Result<u64> {
    // SAFETY: the source is ours.
    let kernel = unsafe { pe.compile("update.cu", SOURCE, &[]) }?.kernel("update")?;
    let (word, stream) = (pe.alloc::<u64>(1)?, pe.stream()?);
    // SAFETY: these are the kernel's parameters.
    unsafe { stream.launch(&kernel, Grid::new(1, 1), &[&word, &atomics, &count]) }?;
    stream.synchronize()?;
    Ok(pe.to_vec(&word)?[0])
}

fn machine() -> Machine {
    let mut machine = Machine::with("usual");
    machine.link("usual.so", "rocm/lib/librocshmem_device_gfx942.bc");
    machine.set("ROCSHMEM_BACKEND", "gda");
    machine
}

fn expect(atomics: u64, (count, sum): (u64, u64), refusal: &[&str]) {
    let launch = anyshmem::platform::Launch::detect().unwrap().unwrap();
    let pe = anyshmem::dynamic::join_launched(&launch, &anyshmem::Settings::from_env().unwrap())
        .unwrap();
    assert_eq!(update(&pe, atomics, count), Ok(sum));
    pe.barrier(pe.world()).unwrap();
    // A PE that hears of the other's failure first gets its words.
    assert_mentions(update(&pe, atomics, count + 1).unwrap_err(), refusal);
}

#[test]
#[ignore = "needs g++"]
fn with_no_atomics_kernels_set_and_sync_but_do_not_add() {
    on_pes(2, machine, || expect(0, (0, 5), &["line 13", "PCIe"]), |_| {});
}

#[test]
#[ignore = "needs g++"]
fn with_only_adds_kernels_do_not_fetch() {
    on_pes(2, machine, || expect(1, (2, 115), &["line 15", "GDRCopy"]), |_| {});
}
