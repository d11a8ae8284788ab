//! Cutting a collective into tiles, and tiles into shares, as `shares.cuh` sees them.

use super::algorithm::{CallArgs, Request};
use super::norm::rows_in_tile;

/// Shares start at cache lines.
pub(super) const LINE_UNITS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    /// The bytes of each piece that a block takes at a time.
    pub tile: usize,
    pub units: usize,
    pub tiles: usize,

    /// The units of 16 bytes that one member has for one other in a tile.
    pub share: usize,
    /// Whether each member reduces only its share of a tile.
    pub is_two_shot: bool,
}

impl Tiling {
    /// Tiles of about `bytes`, in whole lines or rows.
    pub fn new(request: &Request, bytes: usize, is_two_shot: bool) -> Self {
        let (tile, units) = match request.row {
            row @ 1.. => {
                (rows_in_tile(row, bytes) * row, rows_in_tile(row, bytes) * row.div_ceil(16))
            }
            0 => {
                let units = bytes.max(1).div_ceil(16).next_multiple_of(LINE_UNITS);
                (16 * units, units)
            }
        };
        let share = if is_two_shot {
            units.div_ceil(request.team.size).next_multiple_of(LINE_UNITS)
        } else {
            units
        };
        Self { tile, units, tiles: request.piece.div_ceil(tile), share, is_two_shot }
    }

    pub fn describe(self, args: &mut CallArgs) {
        (args.tile, args.tiles, args.share) =
            (self.tile as u32, self.tiles as u32, self.share as u32);
        args.tile_units = self.units as u32;

        args.split = if self.is_two_shot { args.share } else { 0 };
        args.share_reciprocal = crate::kernels::reciprocal(self.share);
    }
}
