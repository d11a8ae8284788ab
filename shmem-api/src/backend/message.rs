//! Sends and receives as plain data.

use std::fmt;

use super::Place;
use crate::{DType, Error, Operation};

/// One side of a message between two members of a team.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// With whom, and which way.
    pub route: Route,
    /// The source or the destination, which this PE's device can address.
    pub place: Place,
    /// What the two sides compare.
    pub envelope: Envelope,
}

/// One direction between this PE and another member. Its messages are matched in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    /// The other member's team rank.
    pub peer: usize,
    /// Whether this PE is the sender.
    pub is_send: bool,
}

/// The length and element type of a message, in one word that is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Envelope(u64);

/// How many of an envelope's low bits are its size in bytes.
pub const ENVELOPE_SIZE_BITS: u32 = 42;
const WIDTH: u32 = ENVELOPE_SIZE_BITS;
const DTYPE: u32 = WIDTH + u16::BITS;

impl Envelope {
    pub(crate) fn new(count: usize, width: usize, dtype: Option<DType>) -> Option<Self> {
        let (bytes, width) = ((count * width) as u64, u16::try_from(width).unwrap_or(0));
        let dtype = dtype.map_or(1, |dtype| dtype as u64 + 2);
        (bytes >> WIDTH == 0).then_some(Self(bytes | u64::from(width) << WIDTH | dtype << DTYPE))
    }

    /// The message's size, which may be zero.
    #[inline]
    pub fn bytes(self) -> usize {
        (self.0 & ((1 << WIDTH) - 1)) as usize
    }

    /// The error for a send and a receive that differ. Each comes with its PE's world rank.
    #[cold]
    pub fn mismatch((from, sent): (usize, Self), (to, wanted): (usize, Self)) -> Error {
        let calls = format!(
            "PE {from} entered send of {sent} to PE {to}, which entered recv of {wanted}; the messages \
             from one member to another are matched in order, and must agree in length and type"
        );
        Error::Mismatch { calls }
    }
}

impl fmt::Display for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = usize::from((self.0 >> WIDTH) as u16);
        let dtype = DType::ALL.get(((self.0 >> DTYPE) as usize).wrapping_sub(2));
        match (self.bytes().checked_div(width), dtype) {
            (Some(count), Some(dtype)) => write!(f, "{count} x {dtype}"),
            (Some(count), None) => write!(f, "{count} x {width} bytes"),
            (None, _) => write!(f, "{} bytes", self.bytes()),
        }
    }
}

impl Message {
    /// The call that queues these.
    pub fn operation(batch: &[Self]) -> Operation {
        match batch {
            [only] => only.route.operation(),
            _ => Operation::SendRecv,
        }
    }
}

impl Route {
    /// A send or a receive.
    pub fn operation(self) -> Operation {
        if self.is_send { Operation::Send } else { Operation::Recv }
    }

    /// Names a message for an error, as in "send of 4 x f32 to PE 1". `pe` is the peer's world rank.
    pub fn describe(self, envelope: Envelope, pe: usize) -> String {
        let way = if self.is_send { "to" } else { "from" };
        format!("{} of {envelope} {way} PE {pe}", self.operation())
    }

    /// The error for two messages on this route at once. `own` and `pe` are world ranks.
    #[cold]
    pub fn overlap(self, own: usize, pe: usize) -> Error {
        let calls = format!(
            "PE {own} began a {} with PE {pe} during another on the same team. The order of two threads' \
             calls, and of graphs that the program replays itself, is not known here; use one stream, \
             order the streams with an event, or use separate teams",
            self.operation()
        );
        Error::Mismatch { calls }
    }
}
