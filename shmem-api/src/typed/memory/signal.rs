//! Words that peers update and streams or hosts wait for.

use std::ops::RangeBounds;

use super::Buffer;
use super::operand::{Operand, Symmetric};
use crate::backend::{SignalUpdate, Wait};
use crate::typed::world::World;
use crate::{Cmp, Error, Operation, Result, SignalOp};

/// A symmetric 64-bit word that starts at zero, from [`Pe::signal`](crate::Pe::signal).
///
/// ```
/// # use std::time::Duration;
/// # use anyshmem::{Cmp, SignalOp};
/// anyshmem::mock::run(4, |pe| {
///     // PE 0 counts the PEs that are done.
///     let done = pe.signal()?;
///     pe.send_signal(&done, SignalOp::Add(1), 0)?;
///     if pe.rank() == 0 {
///         assert_eq!(pe.wait_until(&done, Cmp::Ge(4), Duration::from_secs(10))?, 4);
///     }
///     Ok(())
/// });
/// ```
#[derive(Clone, Debug)]
pub struct Signal(pub(crate) Signals);

impl Signal {
    /// The word as a buffer, for atomics, peer pointers and kernels.
    pub fn as_buffer(&self) -> &Buffer<u64> {
        self.0.as_buffer()
    }

    #[inline]
    pub(crate) fn update(&self, world: &World, op: SignalOp, pe: usize) -> Result<SignalUpdate> {
        world.check_owns(&self.as_buffer().lease.world, "signal")?;
        world.check_pe(pe)?;
        Ok(SignalUpdate { pe, offset: self.as_buffer().offset, op })
    }
}

/// Consecutive [`Signal`]s, from [`Pe::signals`](crate::Pe::signals).
///
/// ```
/// # use std::time::Duration;
/// # use anyshmem::{Cmp, SignalOp};
/// anyshmem::mock::run(3, |pe| {
///     // With a signal for each sender, the receiver learns who has sent.
///     let from = pe.signals(pe.n_pes())?;
///     if pe.rank() == 2 {
///         pe.send_signal(&from.get(2)?, SignalOp::Set(1), 0)?;
///     } else if pe.rank() == 0 {
///         assert_eq!(pe.wait_any(&from, Cmp::Ne(0), Duration::from_secs(10))?, 2);
///     }
///     Ok(())
/// });
/// ```
#[derive(Clone, Debug)]
pub struct Signals(Buffer<u64>);

impl Signals {
    /// The number of signals.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// One of the signals.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn get(&self, index: usize) -> Result<Signal> {
        self.slice(index..=index).map(Signal)
    }

    /// Some of the signals.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// The words as a buffer, for resetting them with `fill`, peer pointers and kernels.
    pub fn as_buffer(&self) -> &Buffer<u64> {
        &self.0
    }

    /// `None` if there is nothing to wait for.
    #[inline]
    pub(crate) fn wait(&self, world: &World, cmp: Cmp, any: bool) -> Result<Option<Wait>> {
        world.check_owns(&self.0.lease.world, "signal")?;
        if any && self.is_empty() {
            let reason = "a wait for any of 0 signals could never end; pass at least one";
            return Err(Error::invalid(Operation::Wait, reason));
        }
        let wait = Wait { offset: self.0.offset, count: self.len(), cmp, any };
        Ok((!self.is_empty()).then_some(wait))
    }
}

/// Uses words of a buffer as signals, so that they can lie beside the data that they guard.
impl From<Buffer<u64>> for Signals {
    fn from(words: Buffer<u64>) -> Self {
        Self(words)
    }
}

impl Symmetric for Signals {
    fn operand(&self) -> Operand<'_> {
        self.0.operand()
    }
}
