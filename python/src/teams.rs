//! Teams, which Python and its compiled graphs name by number.

use std::collections::BTreeMap;

use anyshmem::{Error, Operation, Pe, PeTeam, Result, TeamRank};
use pyo3::prelude::*;

use crate::errors::{exception, invalid};
use crate::world::{Shared, World};

/// The world, the node and the shared team.
const BUILT_IN: usize = 3;

pub struct Teams {
    by_number: BTreeMap<usize, PeTeam>,
    /// A number is never reused, so that a stale one names no other team.
    next: usize,
}

impl Teams {
    pub fn new(pe: &Pe) -> Self {
        let built_in = [pe.world(), pe.node(), pe.shared()].map(PeTeam::clone);
        Self { by_number: built_in.into_iter().enumerate().collect(), next: BUILT_IN }
    }

    pub fn get(&self, operation: Operation, number: usize) -> Result<&PeTeam> {
        let team = self.by_number.get(&number);
        team.ok_or_else(|| invalid(operation, "this team has been destroyed; split another"))
    }

    fn add(&mut self, team: PeTeam) -> usize {
        self.by_number.insert(self.next, team);
        self.next += 1;
        self.next - 1
    }

    fn remove(&mut self, number: usize) {
        if number >= BUILT_IN {
            self.by_number.remove(&number);
        }
    }
}

#[pyfunction]
pub fn team_members(py: Python<'_>, world: &World, team: usize) -> PyResult<Vec<usize>> {
    world.call(py, |local| Ok(local.teams.get(Operation::Split, team)?.members().to_vec()))
}

/// Gives the numbers of the teams that `make` makes of `parent`.
fn split(
    py: Python<'_>,
    world: &World,
    parent: usize,
    make: impl Fn(&Pe, &PeTeam) -> Result<Vec<PeTeam>> + Copy + Send + 'static,
) -> PyResult<Vec<usize>> {
    let attempt = move |pe: &Pe, shared: &Shared| {
        let parent = shared.local()?.teams.get(Operation::Split, parent)?.clone();
        let teams = match make(pe, &parent) {
            Err(limit @ Error::TeamLimit { .. }) => return Ok(Err(limit)),
            made => made?,
        };
        let mut local = shared.local()?;
        Ok(Ok(teams.into_iter().map(|team| local.teams.add(team)).collect()))
    };
    world.call_on_host(py, attempt)?.or_else(|_| {
        // Every member has met the limit. Teams that only reference cycles hold may be the cause.
        py.import("gc")?.call_method0("collect")?;
        world.call_on_host(py, attempt)?.map_err(exception)
    })
}

#[pyfunction]
pub fn split_strided(
    py: Python<'_>,
    world: &World,
    parent: usize,
    start: usize,
    stride: usize,
    size: usize,
) -> PyResult<Vec<usize>> {
    split(py, world, parent, move |pe, parent| {
        pe.split_strided(parent, TeamRank(start), stride, size).map(Vec::from_iter)
    })
}

#[pyfunction]
pub fn split_2d(
    py: Python<'_>,
    world: &World,
    parent: usize,
    row_len: usize,
) -> PyResult<Vec<usize>> {
    split(py, world, parent, move |pe, parent| {
        pe.split_2d(parent, row_len).map(|(row, column)| vec![row, column])
    })
}

#[pyfunction]
pub fn destroy_team(py: Python<'_>, world: &World, number: usize) -> PyResult<()> {
    world.call_on_host(py, move |pe, shared| {
        let team = shared.local()?.teams.get(Operation::Destroy, number)?.clone();
        shared.local()?.teams.remove(number);
        pe.destroy(team)
    })
}

/// Leaves the team's slot to a later split, and does not communicate.
#[pyfunction]
pub fn drop_team(py: Python<'_>, world: &World, number: usize) {
    py.detach(|| drop(world.0.local().map(|mut local| local.teams.remove(number))));
}
