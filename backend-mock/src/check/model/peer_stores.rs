//! Plain stores to other PEs, for which a GPU needs a fence that a kernel's end does not include.
//!
//! `signal_ready` and the collectives that move data make no such fence, and so pass them on to nobody. An actor's
//! stores count as those of a *deputy*, so that a clock can leave them out and keep the actor's other work.

use std::collections::BTreeMap;

use super::order::{Clock, Epoch, Order};

#[derive(Default)]
pub struct PeerStores {
    /// By actor: the time of its last store, and that moment of its deputy.
    deputies: BTreeMap<u32, (u32, Epoch)>,
    /// By deputy: the times of its first and last store that no fence of the PE has covered.
    unfenced: BTreeMap<u32, (u32, u32)>,
}

impl PeerStores {
    /// Gives the moment as which a store counts.
    pub fn note(&mut self, Epoch { actor, time }: Epoch, order: &mut Order) -> Epoch {
        let deputy = match self.deputies.get(&actor) {
            Some(&(last, moment)) if last == time => return moment,
            Some((_, moment)) => moment.actor,
            None => order.add_actor(),
        };
        order.join(deputy, &order.clock(actor).clone());
        let moment = order.tick(deputy);
        order.learn(actor, moment);
        self.deputies.insert(actor, (time, moment));
        self.unfenced.entry(deputy).or_insert((moment.time, 0)).1 = moment.time;
        moment
    }

    pub fn deputy_of(&self, actor: u32) -> Option<u32> {
        self.deputies.get(&actor).map(|(_, moment)| moment.actor)
    }

    /// The PE has made a fence that knew `clock`.
    pub fn fence(&mut self, clock: &Clock) {
        self.unfenced.retain(|&deputy, (first, last)| {
            *first = (clock.time(deputy) + 1).max(*first);
            first <= last
        });
    }

    /// What `clock` knows, without the stores that no fence has covered.
    pub fn left_out_of(&self, clock: &Clock) -> Clock {
        clock.before(self.unfenced.iter().map(|(&actor, &(time, _))| Epoch { actor, time }))
    }
}
