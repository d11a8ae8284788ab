//! All the streams of one PE. No call but the finish visits them all, as there may be thousands.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::timeline::Timeline;

/// How many busy streams a call asks before it leaves the others to later calls.
pub(crate) const GLANCE: usize = 16;

/// Like `retain`, but it stops once it has kept `most_kept` items. The next call goes on from there.
pub(crate) fn retain_in_turn<T, E>(
    items: &mut VecDeque<T>,
    most_kept: usize,
    mut keep: impl FnMut(&T) -> Result<bool, E>,
) -> Result<(), E> {
    let mut kept = 0;
    while kept < most_kept.min(items.len()) {
        if keep(&items[0])? {
            items.rotate_left(1);
            kept += 1;
        } else {
            items.pop_front();
        }
    }
    Ok(())
}

/// Every stream that has a handle, or work that is not known to have landed.
#[derive(Default)]
pub(crate) struct Timelines {
    pub all: VecDeque<Arc<Timeline>>,
    /// Those that the program can capture through the vendor's handle, which only the driver knows of.
    with_raw_handle: Vec<Arc<Timeline>>,
    /// How many are under a capture of ours.
    captures: Arc<AtomicUsize>,
    /// How many numbers have been given to streams, and those of the adopted ones by the vendor's handle.
    numbered: u64,
    adopted: BTreeMap<usize, u64>,
}

impl Timelines {
    /// What a status and a trace call a new stream. One that is adopted again keeps its number.
    pub fn number(&mut self, adopted: Option<usize>) -> u64 {
        let next = self.numbered;
        let number = adopted.map_or(next, |raw| *self.adopted.entry(raw).or_insert(next));
        self.numbered += u64::from(number == next);
        number
    }

    pub fn push(&mut self, timeline: Arc<Timeline>) {
        timeline.count_captures_in(&self.captures);
        if timeline.has_raw_handle() {
            // Sweeping only when it is full keeps a push's mean cost constant.
            if self.with_raw_handle.len() == self.with_raw_handle.capacity() {
                self.with_raw_handle.retain(|timeline| timeline.has_raw_handle());
                self.with_raw_handle.reserve(self.with_raw_handle.len());
            }
            self.with_raw_handle.push(timeline.clone());
        }
        self.all.push_back(timeline);
    }

    /// Forgets streams that `keep` refuses. Where it keeps many, the others are left to later calls.
    pub fn retain(&mut self, mut keep: impl FnMut(&Arc<Timeline>) -> bool) {
        let Ok(()) = retain_in_turn(&mut self.all, GLANCE, |it| Ok::<_, Infallible>(keep(it)));
    }

    pub fn is_any_capturing(&self) -> bool {
        self.captures.load(Relaxed) > 0
            || self.with_raw_handle.iter().any(|timeline| timeline.is_capturing())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_goes_on_where_the_last_stopped() {
        let (mut items, mut asked) = (VecDeque::from_iter(0..7), Vec::new());
        for _ in 0..3 {
            let Ok(()) = retain_in_turn(&mut items, 2, |&item| {
                asked.push(item);
                Ok::<_, Infallible>(item % 3 != 0)
            });
        }
        assert_eq!(asked, [0, 1, 2, 3, 4, 5, 6, 1, 2]);
        assert_eq!(items, [4, 5, 1, 2]);
    }
}
