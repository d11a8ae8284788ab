//! Running a faulty kernel and its corrected twin under the checker.

use anyshmem::mock::{Checker, ReportKind};
use anyshmem::{Buffer, Grid, Pe, PeStream, Result, Signals};

use crate::{assert_has, compiler, kernel, launch, marked_lines};

/// A file's name and text.
type Source = (&'static str, &'static str);

pub const THREAD: Grid = Grid::new(1, 1);
pub const BLOCK: Grid = Grid::new(1, 8);
pub const PAIR: Grid = Grid::new(2, 1);

/// What every kernel works on.
pub struct Scene<'a> {
    pub pe: &'a Pe,
    pub stream: PeStream,
    pub a: Buffer<u32>,
    pub b: Buffer<u32>,
    pub signals: Signals,
    pub fixed: bool,
    source: Source,
}

impl<'a> Scene<'a> {
    pub fn new(pe: &'a Pe, source: Source, fixed: bool) -> Result<Self> {
        let (a, b, signals) = (pe.alloc(8)?, pe.alloc(8)?, pe.signals(2)?);
        Ok(Self { pe, stream: pe.stream()?, a, b, signals, fixed, source })
    }

    #[track_caller]
    pub fn launch(&self, name: &str, grid: Grid) -> Result<()> {
        let Self { pe, stream, a, b, signals, fixed, source } = self;
        launch(stream, &kernel(pe, *source, name)?, grid, &[a, b, signals, &i32::from(*fixed)])
    }
}

/// The corrected `program` must pass. The faulty one must give, under every seed, a report of `kind`
/// with the marked lines of `kernels` and all of `phrases`.
#[track_caller]
pub fn caught(
    source: Source,
    kind: ReportKind,
    kernels: &[&str],
    phrases: &[&str],
    program: impl Fn(&Scene) -> Result<()> + Sync,
) {
    if compiler::is_missing() {
        return;
    }
    let checker = |seeds| Checker::new(3).seeds(seeds).poll_limit(1_000);
    let run = |pe: &Pe, fixed| {
        let scene = Scene::new(pe, source, fixed)?;
        program(&scene).and_then(|()| scene.stream.synchronize())
    };
    checker(0..16).run(|pe| run(pe, true));
    let lines: Vec<_> = kernels.iter().flat_map(|name| marked_lines(source, name)).collect();
    assert!(!lines.is_empty());
    for seed in 0..4 {
        let report = || checker(seed..seed + 1).try_run(|pe| run(pe, false));
        let first = report().expect_err("the fault was missed");
        println!("{first}\n");
        assert_eq!(first.kind(), kind);
        assert_has(&first, lines.iter().map(|line| format!("--> {line}\n")));
        assert_has(&first, phrases);
        assert_eq!(report(), Err(first), "the seed does not replay");
    }
}

macro_rules! twins {
    ($source:ident; $($test:ident: $kernel:literal on $grid:expr => $kind:ident $($phrase:literal)*;)*) => {$(
        #[test]
        fn $test() {
            $crate::twins::caught($source, $kind, &[$kernel], &[$($phrase),*], |scene| scene.launch($kernel, $grid));
        }
    )*};
}
pub(crate) use twins;
