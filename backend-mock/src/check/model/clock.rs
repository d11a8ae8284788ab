//! Vector clocks that share what they have in common.
//!
//! Thousands of streams each know nearly all that their host does, so a clock is a tree whose nodes are
//! copied only when they change. A clone is one pointer, and a join skips the nodes that both have.

use std::sync::Arc;

const LEAF_BITS: u32 = 5;
const BRANCH_BITS: u32 = 4;

/// A moment of one actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch {
    pub actor: u32,
    pub time: u32,
}

/// `None` is all zeros.
type Tree = Option<Arc<Node>>;

#[derive(Clone, Debug)]
enum Node {
    Leaf([u32; 1 << LEAF_BITS]),
    Branch([Tree; 1 << BRANCH_BITS]),
}

/// The latest moment of each actor that is known to have passed.
#[derive(Clone, Debug, Default)]
pub struct Clock {
    root: Tree,
    /// How many branches lie above each leaf.
    height: u32,
}

/// Where `actor` is in a node at that height.
fn index(actor: u32, height: u32) -> usize {
    match height.checked_sub(1) {
        None => actor as usize % (1 << LEAF_BITS),
        Some(below) => (actor as usize >> (LEAF_BITS + below * BRANCH_BITS)) % (1 << BRANCH_BITS),
    }
}

impl Clock {
    fn reaches(&self, actor: u32) -> bool {
        u64::from(actor) >> (LEAF_BITS + self.height * BRANCH_BITS) == 0
    }

    fn raise(&mut self) {
        self.height += 1;
        self.root = self.root.take().map(|root| {
            let mut children = <[Tree; _]>::default();
            children[0] = Some(root);
            Arc::new(Node::Branch(children))
        });
    }

    pub fn time(&self, actor: u32) -> u32 {
        let (mut tree, mut height) = (&self.root, self.height);
        while let Some(node) = tree.as_deref().filter(|_| self.reaches(actor)) {
            match node {
                Node::Leaf(times) => return times[index(actor, 0)],
                Node::Branch(children) => tree = &children[index(actor, height)],
            }
            height -= 1;
        }
        0
    }

    /// This, but knowing of each of those actors only what came before that time.
    pub fn before(&self, moments: impl Iterator<Item = Epoch>) -> Self {
        let mut clock = self.clone();
        for moment in moments.filter(|&moment| self.knows(moment)) {
            *clock.time_mut(moment.actor) = moment.time - 1;
        }
        clock
    }

    pub fn is_empty(&self) -> bool {
        self.root.is_none()
    }

    pub fn knows(&self, epoch: Epoch) -> bool {
        epoch.time <= self.time(epoch.actor)
    }

    pub(super) fn time_mut(&mut self, actor: u32) -> &mut u32 {
        while !self.reaches(actor) {
            self.raise();
        }
        let (mut tree, mut height) = (&mut self.root, self.height);
        loop {
            let zeros = || match height {
                0 => Arc::new(Node::Leaf(Default::default())),
                _ => Arc::new(Node::Branch(Default::default())),
            };
            match Arc::make_mut(tree.get_or_insert_with(zeros)) {
                Node::Leaf(times) => return &mut times[index(actor, 0)],
                Node::Branch(children) => tree = &mut children[index(actor, height)],
            }
            height -= 1;
        }
    }

    pub fn join(&mut self, other: &Self) {
        if other.is_empty() {
            return;
        }
        while self.height < other.height {
            self.raise();
        }
        if self.height == other.height {
            return join(&mut self.root, &other.root);
        }
        let mut raised = other.clone();
        raised.raise();
        self.join(&raised);
    }
}

/// Whether `tree` knows all that `other` does.
fn covers(tree: &Tree, other: &Tree) -> bool {
    let (Some(tree), Some(other)) = (tree, other) else { return other.is_none() };
    Arc::ptr_eq(tree, other)
        || match (&**tree, &**other) {
            // With no early exit, this is a few vector instructions.
            (Node::Leaf(a), Node::Leaf(b)) => {
                a.iter().zip(b).fold(true, |all, (a, b)| all & (a >= b))
            }
            (Node::Branch(a), Node::Branch(b)) => a.iter().zip(b).all(|(a, b)| covers(a, b)),
            _ => unreachable!("both have one height"),
        }
}

fn join(ours: &mut Tree, theirs: &Tree) {
    let Some(other) = theirs else { return };
    if ours.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, other)) {
        return;
    }
    if covers(theirs, ours) {
        *ours = theirs.clone();
    } else if !covers(ours, theirs) {
        match (ours.as_mut().map(Arc::make_mut), &**other) {
            (Some(Node::Leaf(a)), Node::Leaf(b)) => {
                a.iter_mut().zip(b).for_each(|(a, &b)| *a = b.max(*a));
            }
            (Some(Node::Branch(a)), Node::Branch(b)) => {
                a.iter_mut().zip(b).for_each(|(a, b)| join(a, b));
            }
            _ => unreachable!("both have one height, and anything covers zeros"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_clocks_tell_the_same_times_as_plain_vectors() {
        let actors = [0, 1, 31, 32, 33, 511, 512, 8191, 8192, 200_000, u32::MAX];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut clocks = vec![(Clock::default(), actors.map(|_| 0)); 6];
            for _ in 0..60 {
                let (other, its_times) = clocks[rng.usize(..6)].clone();
                let (clock, times) = &mut clocks[rng.usize(..6)];
                if rng.bool() {
                    let which = rng.usize(..actors.len());
                    times[which] += 1;
                    *clock.time_mut(actors[which]) += 1;
                } else {
                    clock.join(&other);
                    times.iter_mut().zip(its_times).for_each(|(a, b)| *a = b.max(*a));
                }
                for (clock, times) in &clocks {
                    assert_eq!(actors.map(|actor| clock.time(actor)), *times);
                }
            }
        }
    }
}
