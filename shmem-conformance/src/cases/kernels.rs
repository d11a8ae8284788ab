//! The program's own kernels, and the calls of the device header that have no scope.

use std::ops::{BitAnd, BitOr, BitXor, Sub};

use shmem_api::Operation::{Graph, Kernel};
use shmem_api::{
    AtomicElement, Cmp, DType, Error, Grid, KernelArg, PeStream, Result, Shmem, Signal, SignalOp,
    Signals, bf16, f16,
};

use super::Token;
use super::failures::{await_failure, check_fatal, stuck};
use crate::case::Setup::ShortTimeout;
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    a_kernel_gets_its_grid_and_its_arguments: needs([Kernel]),
    blocks_put_and_get_at_any_alignment: needs([Kernel]),
    single_values_of_each_size_travel: needs([Kernel]),
    signals_fences_and_quiets_vouch_for_puts: needs([Kernel]),
    waits_know_every_comparison: needs([Kernel]),
    every_atomic_works_on_every_type: needs([Kernel]),
    threads_of_all_pes_take_distinct_tickets: needs([Kernel]),
    barriers_replay_from_a_graph: needs([Kernel, Graph]),
    peer_pointers_agree_with_the_hosts: needs([Kernel]),
    half_types_round_as_rusts_do: needs([Kernel]),
    cooperative_blocks_can_wait_for_each_other: needs([Kernel]),
    the_largest_cooperative_grids_of_all_pes_run_at_once: full() needs([Kernel]),
    early_launches_see_what_their_last_blocks_left: needs([Kernel]),
    a_launch_keeps_its_buffers: needs([Kernel]),
    a_module_built_elsewhere_runs_or_is_refused: needs([Kernel]),
    a_compile_error_has_the_line: needs([Kernel]),
    bad_launches_leave_the_world_usable: needs([Kernel]),
    arguments_that_do_not_fit_are_refused: needs([Kernel]),
    a_wait_that_times_out_has_the_line: setup(ShortTimeout) ends_world() needs([Kernel]),
    a_pe_that_a_kernel_waits_for_is_named: full() setup(ShortTimeout) ends_world() pes(2) needs([Kernel]),
    a_kernel_fails_the_world_in_its_own_words: full() ends_world() needs([Kernel]),
    a_rank_that_names_no_pe_is_named: full() ends_world() needs([Kernel]),
    a_barrier_that_a_pe_misses_times_out: full() setup(ShortTimeout) ends_world() pes(2) needs([Kernel]),
}

const SOURCE: &str = include_str!("kernels.cu");
const THREAD: Grid = Grid::new(1, 1);
/// No multiple of a warp's width.
const BYTES: Grid = Grid::new(1, 37);

/// A source's kernels, and a stream for them.
pub(super) struct Runner {
    module: shmem_api::Module,
    stream: PeStream,
}

impl Runner {
    fn new(pe: &Tester<impl Shmem>) -> Result<Self> {
        Self::of(pe, ("kernels.cu", SOURCE), &[], &[])
    }

    pub fn of(
        pe: &Tester<impl Shmem>,
        (name, source): (&str, &str),
        options: &[&str],
        kernels: &[&str],
    ) -> Result<Self> {
        // SAFETY: the source is ours.
        let module = unsafe { pe.compile_named(name, source, options, kernels) }?;
        // A first compilation takes long, and on a GPU no PE may load while a peer's kernel waits for it.
        pe.world_barrier()?;
        Ok(Self { module, stream: pe.stream()? })
    }

    #[track_caller]
    fn launch(&self, name: &str, grid: Grid, arguments: &[&dyn KernelArg]) -> Result<()> {
        // SAFETY: each case passes the kernel's parameters, with buffers of the sizes that it assumes.
        unsafe { self.stream.launch(&self.module.kernel(name)?, grid, arguments) }
    }

    /// Returns once the kernel's work has landed, on every PE.
    #[track_caller]
    pub fn run(
        &self,
        pe: &Tester<impl Shmem>,
        name: &str,
        grid: Grid,
        arguments: &[&dyn KernelArg],
    ) -> Result<()> {
        self.launch(name, grid, arguments)?;
        pe.land(&self.stream)
    }
}

/// The number of the line of `kernels.cu` that has this text.
fn line_of(text: &str) -> String {
    (1 + SOURCE.lines().take_while(|line| !line.contains(text)).count()).to_string()
}

fn a_kernel_gets_its_grid_and_its_arguments(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, token) = (Runner::new(pe)?, Token { id: 70_000, weight: 0.25, experts: [1, 9] });
    let (cells, echo) = (pe.tensor(&[12, 30], DType::U32)?, pe.alloc_local::<f64>(7)?);
    let grid = Grid::new_3d([2, 3, 2], [5, 2, 3]).with_shared_bytes(30 * size_of::<u32>());
    runner.run(pe, "places", grid, &[&200_u8, &token, &cells, &-1e100_f64, &echo])?;
    let cells = pe.to_vec(&cells.as_buffer::<u32>()?)?;
    pe.check_each("the places", &cells, |at| (at / 30 * 30 + 29 - at % 30) as u32);
    let expected = [pe.rank() as f64, pe.n_pes() as f64, 200.0, -1e100, 70_000.0, 0.25, 9.0];
    pe.check_eq("the arguments", &pe.to_vec(&echo)?[..], &expected);
    Ok(())
}

fn blocks_put_and_get_at_any_alignment(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = 11_000;
    let byte = |rank: usize, at: usize| (1 + (at * 7 + rank * 31) % 255) as u8;
    let runner = Runner::new(pe)?;
    let src = pe.alloc_from(&Vec::from_iter((0..LEN).map(|at| byte(pe.rank(), at))))?;
    for (to, from, count) in [
        (0, 0, 4096),
        (16, 0, 4109),
        (8, 24, 1000),
        (3, 3, 10_099),
        (2, 6, 4098),
        (1, 6, 333),
        (8, 4, 20),
        (5, 9, 1),
        (2, 2, 0),
    ] {
        let all = [pe.alloc::<u8>(LEN)?, pe.alloc(LEN)?, pe.alloc(LEN)?];
        let [put, got, later] = [all[0].slice(to..)?, all[1].slice(to..)?, all[2].slice(to..)?];
        runner.run(pe, "transfer", BYTES, &[&put, &got, &later, &src.slice(from..)?, &count])?;
        for (what, buffer, rank) in
            [("put", 0, pe.left()), ("get", 1, pe.right()), ("get_nbi", 2, pe.left())]
        {
            let what = format_args!("{what} of {count} bytes from {from} to {to}");
            pe.check_each(what, &pe.to_vec(&all[buffer])?, |at| {
                if (to..to + count).contains(&at) { byte(rank, at - to + from) } else { 0 }
            });
        }
    }
    Ok(())
}

fn single_values_of_each_size_travel(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, me) = (Runner::new(pe)?, pe.rank() as u8);
    let (bytes, shorts) = (pe.alloc_from(&[me, 0, 0])?, pe.alloc_from(&[i16::from(me), 0, 0])?);
    let (floats, longs) =
        (pe.alloc_from(&[f32::from(me), 0.0, 0.0])?, pe.alloc_from(&[u64::from(me), 0, 0])?);
    runner.run(pe, "values", THREAD, &[&bytes, &shorts, &floats, &longs])?;
    let from = ((pe.left() + pe.n_pes() - 1) % pe.n_pes()) as u8;
    pe.check_eq("u8", &pe.to_vec(&bytes)?[1..], &[from.wrapping_add(100), 0]);
    pe.check_eq("i16", &pe.to_vec(&shorts)?[1..], &[i16::from(from) - 300, 0]);
    pe.check_eq("f32", &pe.to_vec(&floats)?[1..], &[f32::from(from) + 0.5, 0.0]);
    pe.check_eq("u64", &pe.to_vec(&longs)?[1..], &[u64::from(from) + (1 << 40), 0]);
    Ok(())
}

fn signals_fences_and_quiets_vouch_for_puts(pe: &Tester<impl Shmem>) -> Result<()> {
    const COUNT: usize = 100;
    let token =
        |rank: usize, at: usize| Token { id: at as u32, weight: 1.0, experts: [rank as u16; 2] };
    let runner = Runner::new(pe)?;
    let outbox = pe.alloc_from(&Vec::from_iter((0..COUNT).map(|at| token(pe.rank(), at))))?;
    let (inbox, seen) = (pe.alloc::<Token>(4 * COUNT)?, pe.alloc::<Token>(4 * COUNT)?);
    let (signals, word) = (Signals::from(pe.alloc_from(&[10_u64; 5])?), pe.alloc::<u32>(1)?);
    runner.run(pe, "vouch", BYTES, &[&inbox, &seen, &outbox, &COUNT, &signals, &word])?;
    pe.check_each("what the waits saw", &pe.to_vec(&seen)?, |at| token(pe.left(), at % COUNT));
    pe.check_eq("the signals", pe.to_vec(signals.as_buffer())?, vec![7, 12, 9, 14, 11]);
    Ok(())
}

fn waits_know_every_comparison(pe: &Tester<impl Shmem>) -> Result<()> {
    // How far from the bound a word lies that fails each comparison, and one that meets it.
    const FAILS: [i8; 6] = [-1, 0, 0, -1, 0, 1];
    const MEETS: [i8; 6] = [0, 1, 1, 0, -1, 0];
    let long = |step: i8| (1_u64 << 63).wrapping_add_signed(step.into());
    let short = |step: i8| (1_u32 << 31).wrapping_add_signed(step.into());
    let (runner, found) = (Runner::new(pe)?, pe.alloc::<u64>(12)?);
    let (signals, words) =
        (Signals::from(pe.alloc_from(&FAILS.map(long))?), pe.alloc_from(&MEETS.map(short))?);
    runner.launch("compare", BYTES, &[&signals, &words, &found])?;
    for (index, step) in MEETS.into_iter().enumerate() {
        pe.delay();
        pe.send_signal(&signals.get(index)?, SignalOp::Set(long(step)), pe.right())?;
    }
    pe.land(&runner.stream)?;
    let expected = [MEETS.map(long), MEETS.map(|step| short(step).into())].concat();
    pe.check_eq("the values that ended the waits", pe.to_vec(&found)?, expected);
    Ok(())
}

fn every_atomic_works_on_every_type(pe: &Tester<impl Shmem>) -> Result<()> {
    fn on<T>(pe: &Tester<impl Shmem>, runner: &Runner, top: T) -> Result<()>
    where
        T: AtomicElement
            + From<u8>
            + BitAnd<Output = T>
            + BitOr<Output = T>
            + BitXor<Output = T>
            + Sub<Output = T>,
    {
        let (first, ten) = (top | T::from(12), T::from(10));
        let (words, old) = (pe.alloc_from(&[first; 14])?, pe.alloc::<T>(8)?);
        runner.run(pe, &format!("atomics_{}", T::DTYPE), THREAD, &[&words, &old])?;
        let updates = [ten, first - T::from(1), first & ten, first | ten, first ^ ten];
        let expected = [&[first][..], &updates, &[ten, first], &updates, &[first]].concat();
        pe.check_eq(format_args!("the words of {}", T::DTYPE), pe.to_vec(&words)?, expected);
        pe.check_each(format_args!("the old values of {}", T::DTYPE), &pe.to_vec(&old)?, |_| first);
        Ok(())
    }
    let runner = Runner::new(pe)?;
    on(pe, &runner, i32::MIN)?;
    on(pe, &runner, 1_u32 << 31)?;
    on(pe, &runner, i64::MIN)?;
    on(pe, &runner, 1_u64 << 63)
}

fn threads_of_all_pes_take_distinct_tickets(pe: &Tester<impl Shmem>) -> Result<()> {
    // The count carries into the upper half of the word.
    const FIRST: u64 = (1 << 32) - 50;
    let (runner, next, tickets) =
        (Runner::new(pe)?, pe.alloc_from(&[FIRST])?, pe.alloc::<u64>(3 * 37)?);
    runner.run(pe, "take_tickets", Grid::new(3, 37), &[&next, &tickets])?;
    let mut all = pe.all_gather(pe.world(), &pe.to_vec(&tickets)?)?;
    all.sort_unstable();
    pe.check_each("the tickets", &all, |at| FIRST + at as u64);
    Ok(())
}

fn barriers_replay_from_a_graph(pe: &Tester<impl Shmem>) -> Result<()> {
    const REPLAYS: usize = 11;
    let (runner, inbox) = (Runner::new(pe)?, pe.alloc::<u32>(1)?);
    let (value, kernel) =
        (pe.alloc_from(&[pe.rank() as u32 + 1])?, runner.module.kernel("rotate")?);
    // SAFETY: these are the kernel's parameters.
    let graph = runner
        .stream
        .capture(|stream| unsafe { stream.launch(&kernel, BYTES, &[&value, &inbox]) })?;
    drop((inbox, kernel));
    (0..REPLAYS).try_for_each(|_| runner.stream.replay(&graph))?;
    pe.land(&runner.stream)?;
    let origin = (pe.rank() + REPLAYS * (pe.n_pes() - 1)) % pe.n_pes();
    pe.check_eq("the value", pe.to_vec(&value)?, vec![origin as u32 + 1]);
    Ok(())
}

fn peer_pointers_agree_with_the_hosts(pe: &Tester<impl Shmem>) -> Result<()> {
    let runner = Runner::new(pe)?;
    let (cells, is_mapped) = (pe.alloc::<u32>(pe.n_pes())?, pe.alloc::<u8>(pe.n_pes())?);
    runner.run(pe, "store_to_peers", THREAD, &[&cells, &is_mapped])?;
    pe.check_each("the peers' stores", &pe.to_vec(&cells)?, |_| 1);
    for (peer, is_mapped) in pe.to_vec(&is_mapped)?.into_iter().enumerate() {
        let what = format_args!("whether PE {peer} is mapped");
        pe.check_eq(what, is_mapped != 0, pe.peer_ptr(&cells, peer)?.is_some());
    }
    Ok(())
}

fn half_types_round_as_rusts_do(pe: &Tester<impl Shmem>) -> Result<()> {
    // Ties of each type in both directions, an overflow, a subnormal, and what has no digits.
    let values =
        [257.0, 259.0, 2049.0, 2051.0, 65520.0, 3e-7, -0.0, 0.1, f32::NEG_INFINITY, f32::NAN];
    let (runner, input, sums) = (Runner::new(pe)?, pe.alloc_from(&values)?, pe.alloc::<f32>(10)?);
    let (halves, brains) = (pe.alloc::<f16>(10)?, pe.alloc::<bf16>(10)?);
    runner.run(pe, "round_halves", Grid::new(1, 10), &[&input, &halves, &brains, &sums])?;
    let (halves, brains, sums) = (pe.to_vec(&halves)?, pe.to_vec(&brains)?, pe.to_vec(&sums)?);
    for (at, value) in values.into_iter().enumerate() {
        let (half, brain) = (f16::from_f32(value).to_f32(), bf16::from_f32(value).to_f32());
        // As text, NaNs are equal and the zeros are not.
        let found = format!("{:?}", [halves[at].to_f32(), brains[at].to_f32(), sums[at]]);
        pe.check_eq(
            format_args!("{value} as halves"),
            found,
            format!("{:?}", [half, brain, half + brain]),
        );
    }
    Ok(())
}

fn cooperative_blocks_can_wait_for_each_other(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, arrived) = (Runner::new(pe)?, pe.signal()?);
    let blocks = runner.module.kernel("sync_blocks")?.resident_blocks(37, 0)?.min(24);
    let (written, read) = (pe.alloc::<u32>(24)?, pe.alloc::<u32>(24)?);
    runner.run(
        pe,
        "sync_blocks",
        Grid::new(blocks, 37).cooperative(),
        &[&arrived, &written, &read],
    )?;
    pe.check_each("what was read", &pe.to_vec(&read)?[..blocks], |at| {
        ((at + 1) % blocks + 1) as u32
    });
    Ok(())
}

fn the_largest_cooperative_grids_of_all_pes_run_at_once(pe: &Tester<impl Shmem>) -> Result<()> {
    // On the CPU a block is a thread of the system, and a large one is slow.
    let (threads, most) =
        if pe.device() == shmem_api::Device::Cpu { (1, 8) } else { (256, usize::MAX) };
    let (runner, arrived) = (Runner::new(pe)?, pe.signal()?);
    let blocks = runner.module.kernel("sync_all_blocks")?.resident_blocks(threads, 0)?.min(most);
    let total: u64 = pe.all_gather(pe.world(), &[blocks as u64])?.iter().sum();
    runner.run(
        pe,
        "sync_all_blocks",
        Grid::new(blocks, threads).cooperative(),
        &[&arrived, &total],
    )?;
    pe.check_eq("blocks that arrived", pe.fetch_signal(&arrived)?, total);
    Ok(())
}

fn a_launch_keeps_its_buffers(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, go) = (Runner::new(pe)?, pe.signal()?);
    runner.launch("store_when_told", THREAD, &[&pe.alloc::<u32>(1)?, &go, &5_u32])?;
    let later = [pe.alloc::<u32>(1)?, pe.alloc::<u32>(1)?];
    pe.send_signal(&go, SignalOp::Set(77), pe.rank())?;
    pe.land(&runner.stream)?;
    pe.check_eq("the later buffers", [pe.to_vec(&later[0])?[0], pe.to_vec(&later[1])?[0]], [0, 0]);
    Ok(())
}

fn a_compile_error_has_the_line(pe: &Tester<impl Shmem>) -> Result<()> {
    let compile = |call: &str| {
        let source =
            format!("#include <anyshmem.cuh>\n#line 4321\n__global__ void k(int* p) {{ {call}; }}");
        // SAFETY: the source does not compile.
        unsafe { pe.compile("mine.cu", &source, &[]) }
    };
    refused!(pe, compile("misspelt(p)"), Error::Compile { .. }, "mine.cu", "4321", "misspelt");
    let bitwise = compile("anyshmem::atomic_or((float*)p, 1, 0)");
    refused!(pe, bitwise, Error::Compile { .. }, "4321", "a float can only");
    pe.world_barrier()
}

fn bad_launches_leave_the_world_usable(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, signal, me) = (Runner::new(pe)?, pe.signal()?, pe.rank() as i32);
    let kernel = runner.module.kernel("signal_pe")?;
    let launch = |grid| runner.launch("signal_pe", grid, &[&signal, &me]);
    refused!(pe, runner.module.kernel("absent"), Error::Invalid { .. }, "absent", "extern \"C\"");
    refused!(pe, launch(Grid::new(0, 1)), Error::Invalid { .. }, "[0, 1, 1]");
    refused!(pe, launch(Grid::new(1, 1025)), Error::Invalid { .. }, "1025");
    refused!(pe, launch(THREAD.with_shared_bytes(1 << 30)), Error::Invalid { .. }, "1073741824");
    let too_many = kernel.resident_blocks(1, 0)? + 1;
    refused!(
        pe,
        launch(Grid::new(too_many, 1).cooperative()),
        Error::Invalid { .. },
        &too_many.to_string()
    );
    // SAFETY: none of these is loaded.
    unsafe {
        refused!(pe, pe.load_module(&[]), Error::Invalid { .. }, "empty");
        refused!(pe, pe.register_module(std::ptr::null_mut()), Error::Invalid { .. }, "null");
        refused!(pe, pe.compile("k.cu", "\0", &[]), Error::Invalid { .. }, "NUL");
        let captured = runner.stream.capture(|_| pe.compile("kernels.cu", SOURCE, &[]).map(drop));
        refused!(pe, captured, Error::Capturing { .. });
    }
    runner.stream.synchronize()?;
    pe.check_eq("the signal after the refusals", pe.fetch_signal(&signal)?, 0);
    launch(THREAD)?;
    runner.stream.synchronize()?;
    pe.check_eq("the signal after a launch", pe.fetch_signal(&signal)?, 1);
    Ok(())
}

/// Each mistake here is harmless where it goes unseen.
fn arguments_that_do_not_fit_are_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, signal, me) = (Runner::new(pe)?, pe.signal()?, pe.rank() as i32);
    let extra = runner.launch("signal_pe", THREAD, &[&signal, &me, &me]);
    if extra.is_ok() {
        runner.stream.synchronize()?;
        return pe.skip("the backend cannot tell a kernel's parameters");
    }
    refused!(pe, extra, Error::Invalid { .. }, "signal_pe takes 2", "given 3");
    let wide = runner.launch("signal_pe", THREAD, &[&signal, &i64::from(me)]);
    refused!(pe, wide, Error::Invalid { .. }, "argument 1", "8 bytes", "has 4");
    runner.stream.synchronize()
}

fn a_wait_that_times_out_has_the_line(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, cell, never) = (Runner::new(pe)?, pe.alloc::<u32>(1)?, pe.signal()?);
    let result = match pe.rank() {
        0 => (runner.launch("store_when_told", THREAD, &[&cell, &never, &1_u32]))
            .and_then(|()| runner.stream.synchronize()),
        _ => await_failure(pe, &never),
    };
    let line = line_of("wait_until(go, Cmp::Ge, 77)");
    let is_it = stuck(
        pe,
        format!("kernels.cu:{line}"),
        move |error| matches!(error, Error::Timeout { pe: 0, waiting_for, .. } if waiting_for.contains(">= 77") && waiting_for.contains(&line)),
    );
    check_fatal(pe, &runner.stream, result, is_it)
}

fn early_launches_see_what_their_last_blocks_left(pe: &Tester<impl Shmem>) -> Result<()> {
    const BLOCKS: u32 = 5;
    const THREADS: u32 = 37;
    let (runner, ready, fetched) = (Runner::new(pe)?, pe.signal()?, pe.alloc::<u32>(1)?);
    let (terms, counter) = (pe.alloc::<u32>((BLOCKS * THREADS) as usize)?, pe.alloc::<u32>(1)?);
    let (total, mut expected) = (pe.alloc_from(&[pe.rank() as u32])?, pe.right() as u32);
    for _ in 0..4 {
        let grid = Grid::new(BLOCKS as usize, THREADS as usize).early();
        runner.launch("sum_in_last_block", grid, &[&terms, &counter, &total])?;
        expected += (0..BLOCKS).map(|block| THREADS * (expected % 7 + block)).sum::<u32>();
    }
    runner.run(pe, "fetch_when_ready", THREAD.early(), &[&total, &fetched, &ready])?;
    pe.check_eq("the neighbour's total", pe.to_vec(&fetched)?[0], expected);
    pe.check_eq("the counter", pe.to_vec(&counter)?[0], 0);
    Ok(())
}

fn a_pe_that_a_kernel_waits_for_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, never, last) = (Runner::new(pe)?, pe.signal()?, pe.n_pes() - 1);
    let result = match pe.rank() {
        0 => (runner.launch("await_last_pe", THREAD, &[&never]))
            .and_then(|()| runner.stream.synchronize()),
        _ => await_failure(pe, &never),
    };
    let is_it = stuck(
        pe,
        format!("PE {last} is to set it"),
        move |error| matches!(error, Error::Timeout { missing, .. } if *missing == [last]),
    );
    check_fatal(pe, &runner.stream, result, is_it)
}

/// PE 0 calls `launch` with a signal, and the error must have both of the `words`.
fn fails_on_pe_0(
    pe: &Tester<impl Shmem>,
    words: [String; 2],
    launch: impl FnOnce(&Runner, &Signal) -> Result<()>,
) -> Result<()> {
    let (runner, never, ready) = (Runner::new(pe)?, pe.signal()?, pe.signal()?);
    // The world must not fail while a peer is still allocating.
    let result = match pe.rank() {
        0 => (runner.stream.wait_until(&ready, Cmp::Eq(pe.n_pes() as u64 - 1)))
            .and_then(|()| launch(&runner, &never))
            .and_then(|()| runner.stream.synchronize()),
        _ => pe.send_signal(&ready, SignalOp::Add(1), 0).and_then(|()| await_failure(pe, &never)),
    };
    check_fatal(pe, &runner.stream, result, move |error| {
        words.iter().all(|word| error.to_string().contains(word))
    })
}

fn a_kernel_fails_the_world_in_its_own_words(pe: &Tester<impl Shmem>) -> Result<()> {
    let words = ["-5 is not 1099511627776, by 7 ms".into(), line_of("KERNEL complain")];
    fails_on_pe_0(pe, words, |runner, _| runner.launch("complain", Grid::new(3, 70), &[&-5_i32]))
}

fn a_rank_that_names_no_pe_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let words = ["-54321".into(), line_of("KERNEL signal_pe")];
    fails_on_pe_0(pe, words, |runner, word| {
        runner.launch("signal_pe", THREAD, &[word, &-54_321_i32])
    })
}

fn a_barrier_that_a_pe_misses_times_out(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, never) = (Runner::new(pe)?, pe.signal()?);
    let (value, inbox) = (pe.alloc::<u32>(1)?, pe.alloc::<u32>(1)?);
    let result = match pe.is_last() {
        true => await_failure(pe, &never),
        false => (runner.launch("rotate", BYTES, &[&value, &inbox]))
            .and_then(|()| runner.stream.synchronize()),
    };
    let line = line_of("  barrier_block();");
    let is_it = stuck(
        pe,
        format!("kernels.cu:{line}"),
        move |error| matches!(error, Error::Timeout { waiting_for, .. } if waiting_for.contains(&line)),
    );
    check_fatal(pe, &runner.stream, result, is_it)
}

/// Only NVIDIA's drivers take text, so any other backend must refuse it.
fn a_module_built_elsewhere_runs_or_is_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    const PTX: &str = ".version 7.0\n.target sm_70\n.address_size 64
        .visible .entry mark(.param .u64 cell) {
            .reg .u64 at; ld.param.u64 at, [cell]; st.u32 [at], 41; ret;
        }";
    let (cell, stream) = (pe.alloc::<u32>(1)?, pe.stream()?);
    // SAFETY: the text is whole, and calls no vendor.
    let loaded = unsafe { pe.load_module(PTX.as_bytes()) };
    if !matches!(pe.device(), shmem_api::Device::Cuda(_)) {
        refused!(pe, loaded, Error::Invalid { .. } | Error::Unsupported { .. });
        return Ok(());
    }
    // SAFETY: the kernel writes one word of its one argument.
    unsafe { stream.launch(&loaded?.kernel("mark")?, THREAD, &[&cell]) }?;
    stream.synchronize()?;
    pe.check_eq("the word that the module wrote", pe.to_vec(&cell)?[0], 41);
    Ok(())
}
