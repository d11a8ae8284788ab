//! The arguments of `norm.cuh`.

use bytemuck::Zeroable;
use shmem_api::backend::{Norm, Place, Scaling};
use shmem_api::{Operation, Result};

use crate::device::Context;
use crate::kernels::{THREADS, codes, defines, reciprocal, shared_structs};

/// The most in a tile of several rows, for a block's shared memory.
const TILE_UNITS: usize = 2048;
const CHUNKS: usize = 256;
/// How many chunks a collective can have if its rows are spread over blocks.
pub(super) const SHARED_CHUNKS: usize = 2048;

codes!(ScalingCode {
    None = "SCALING_NONE",
    Static = "SCALING_STATIC",
    PerRow = "SCALING_PER_ROW",
    PerGroup = "SCALING_PER_GROUP",
});

shared_structs! {
    NormArgs {
        residual, weight, scales,
        /// In bytes, in units of 16, and in chunks of 32 of those.
        row: u32, row_units: u32, row_chunks: u32,
        chunks_reciprocal: u32, eps_bits: u32, adds_one: u32, scaling: u32, group: u32,

    }
    NormAloneArgs { dst, sums, bytes, tile, dtype, norm: NormArgs as "NormArgs" }
}

pub(super) fn source() -> String {
    defines([
        ("NORM_TILE_UNITS", TILE_UNITS),
        ("NORM_CHUNKS", CHUNKS),
        ("NORM_SHARED_CHUNKS", SHARED_CHUNKS),
    ]) + &ScalingCode::cpp()
        + &NormArgs::cpp()
        + include_str!("norm.cuh")
        + include_str!("norm_rows.cuh")
}

/// How many rows of `row` bytes make a tile of about `bytes`.
pub(super) fn rows_in_tile(row: usize, bytes: usize) -> usize {
    let units = row.div_ceil(16);
    bytes.div_ceil(row).min(TILE_UNITS / units).min(CHUNKS / units.div_ceil(32)).max(1)
}

impl NormAloneArgs {
    pub fn new(
        context: &Context,
        norm: &Norm,
        dst: Place,
        (sums, rows): (Place, usize),
    ) -> Result<Self> {
        let ((dst, sums), row) = (context.copy_ends(dst, sums)?, norm.row_bytes());
        let (bytes, tile) = (rows * row, rows_in_tile(row, 16 * THREADS) * row);
        Ok(Self {
            dst,
            sums,
            bytes,
            tile,
            dtype: norm.dtype as usize,
            norm: NormArgs::new(context, norm)?,
        })
    }

    pub fn threads(&self) -> usize {
        self.bytes.div_ceil(self.tile) * THREADS
    }
}

impl NormArgs {
    pub fn new(context: &Context, norm: &Norm) -> Result<Self> {
        let row = norm.row * norm.dtype.size();
        let (residual, weight) = context.copy_ends(norm.residual, norm.weight)?;
        let mut args = Self {
            residual,
            weight,
            row: row as u32,
            row_units: row.div_ceil(16) as u32,
            row_chunks: row.div_ceil(16 * 32) as u32,
            chunks_reciprocal: reciprocal(row.div_ceil(16 * 32)),
            eps_bits: norm.eps.to_bits(),
            adds_one: norm.adds_one.into(),
            ..Self::zeroed()
        };
        let Some((scaling, scales)) = norm.fp8 else { return Ok(args) };
        let (scaling, group) = match scaling {
            Scaling::Static => (ScalingCode::Static, 0),
            Scaling::PerRow => (ScalingCode::PerRow, 0),
            Scaling::PerGroup(group) => (ScalingCode::PerGroup, group),
            _ => {
                return Err(context
                    .unsupported(Operation::AllReduceRmsNorm, "it does not know that scaling"));
            }
        };
        (args.scales, args.scaling, args.group) =
            (context.copy_ends(scales, scales)?.0, scaling as u32, group as u32);
        Ok(args)
    }

    /// Has a low bit set if some unit is not aligned.
    pub fn alignment(&self) -> usize {
        self.residual | self.weight | self.row as usize
    }
}
