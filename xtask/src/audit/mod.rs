//! Checks compiled code against the rules of `shmem-gpu/src/kernels/ordering.cuh`.

pub mod amdgcn;
pub mod ptx;

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};

/// Fails with all of them, if there are any.
pub fn conclude(faults: &[String]) -> Result<()> {
    ensure!(faults.is_empty(), "the compiled code fails its audit:\n{}", faults.join("\n"));
    Ok(())
}

/// Where an instruction leads.
struct Flow<'a> {
    jumps_to: Option<&'a str>,
    goes_on: bool,
}

/// A function's instructions, by whose indices the methods speak.
#[derive(Default)]
struct Function<'a> {
    name: &'a str,
    instructions: Vec<(&'a str, Flow<'a>)>,
    labels: HashMap<&'a str, usize>,
}

impl<'a> Function<'a> {
    fn label_next(&mut self, label: &'a str) {
        self.labels.insert(label, self.instructions.len());
    }

    fn text(&self, at: usize) -> &str {
        self.instructions[at].0
    }

    fn all(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<usize> {
        (0..self.instructions.len()).filter(|&at| is_wanted(self.text(at))).collect()
    }

    fn successors(&self, at: usize) -> impl Iterator<Item = usize> {
        let Flow { jumps_to, goes_on } = self.instructions[at].1;
        let next = [jumps_to.map(|label| self.labels[label]), goes_on.then_some(at + 1)];
        next.into_iter().flatten().filter(|&next| next < self.instructions.len())
    }

    /// What can run after one of `starts`, on a path that passes no instruction which `stops` it.
    fn reach(&self, starts: &[usize], stops: impl Fn(usize) -> bool) -> BTreeSet<usize> {
        let (mut reached, mut open) = (BTreeSet::new(), starts.to_vec());
        while let Some(at) = open.pop() {
            open.extend(self.successors(at).filter(|&next| !stops(next) && reached.insert(next)));
        }
        reached
    }
}
