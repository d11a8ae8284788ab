//! Teams, which Python and its compiled graphs name by number.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyshmem::dynamic::ForeignGraph;
use anyshmem::{Error, Operation, Pe, PeTeam, Result, TeamRank};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::daemons::guarded;
use crate::errors::{exception, invalid};
use crate::world::{Shared, World};

/// The world, the node and the shared team.
const BUILT_IN: usize = 3;

/// Those of a graph of PyTorch's, until one of their teams is destroyed.
pub type GraphCalls = Mutex<Option<ForeignGraph>>;

pub struct Teams {
    by_number: BTreeMap<usize, PeTeam>,
    /// A number is never reused, so that a stale one names no other team.
    next: usize,
    graphs: Vec<Weak<GraphCalls>>,
}

impl Teams {
    pub fn new(pe: &Pe) -> Self {
        let built_in = [pe.world(), pe.node(), pe.shared()].map(PeTeam::clone);
        Self {
            by_number: built_in.into_iter().enumerate().collect(),
            next: BUILT_IN,
            graphs: Vec::new(),
        }
    }

    pub fn get(&self, operation: Operation, number: usize) -> Result<&PeTeam> {
        let team = self.by_number.get(&number);
        team.ok_or_else(|| invalid(operation, "this team has been destroyed; make another"))
    }

    fn add(&mut self, team: PeTeam) -> usize {
        self.by_number.insert(self.next, team);
        self.next += 1;
        self.next - 1
    }

    pub fn add_graph(&mut self, graph: ForeignGraph) -> Arc<GraphCalls> {
        let calls = Arc::new(Mutex::new(Some(graph)));
        self.graphs.retain(|graph| graph.strong_count() > 0);
        self.graphs.push(Arc::downgrade(&calls));
        calls
    }

    /// A compiler can own graphs, which the program then cannot drop.
    fn take_from_graphs(&self, team: &PeTeam) {
        for calls in self.graphs.iter().filter_map(Weak::upgrade) {
            calls.lock().take_if(|graph| graph.holds(team));
        }
    }

    fn remove(&mut self, number: usize) -> Option<PeTeam> {
        (number >= BUILT_IN).then(|| self.by_number.remove(&number))?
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
    make_teams(py, world, move |pe, shared| {
        let parent = shared.local()?.teams.get(Operation::Split, parent)?.clone();
        make(pe, &parent)
    })
}

/// Gives the numbers of the teams that `make` makes.
fn make_teams(
    py: Python<'_>,
    world: &World,
    make: impl Fn(&Pe, &Shared) -> Result<Vec<PeTeam>> + Clone + Send + 'static,
) -> PyResult<Vec<usize>> {
    let attempt = move |pe: &Pe, shared: &Shared| {
        let teams = match make(pe, shared) {
            Err(limit @ (Error::TeamLimit { .. } | Error::StillBusy { .. })) => {
                return Ok(Err(limit));
            }
            made => made?,
        };
        let mut local = shared.local()?;
        Ok(Ok(teams.into_iter().map(|team| local.teams.add(team)).collect()))
    };
    world.call_on_host(py, attempt.clone())?.or_else(|_| {
        // Every member has met the limit. Teams that only reference cycles hold may be the cause.
        guarded(|| py.import("gc")?.call_method0("collect"))?;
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
pub fn split_by_colour(
    py: Python<'_>,
    world: &World,
    parent: usize,
    colour: Option<i64>,
    key: i64,
) -> PyResult<Vec<usize>> {
    split(py, world, parent, move |pe, parent| pe.split(parent, colour, key).map(Vec::from_iter))
}

#[pyfunction]
pub fn team_of(
    py: Python<'_>,
    world: &World,
    members: Vec<usize>,
    seconds: Option<f64>,
) -> PyResult<Vec<usize>> {
    let timeout = seconds.map(duration).transpose()?;
    make_teams(py, world, move |pe, _| {
        let team = match timeout {
            Some(timeout) => pe.team_of_within(&members, timeout),
            None => pe.team_of(&members),
        };
        Ok(vec![team?])
    })
}

fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        PyValueError::new_err(format!("the timeout is {seconds} s, but must be from 1ms to a year"))
    })
}

#[pyfunction]
pub fn team_timeout(py: Python<'_>, world: &World, team: usize) -> PyResult<Option<f64>> {
    let timeout =
        world.call(py, |local| Ok(local.teams.get(Operation::TeamOf, team)?.timeout()))?;
    Ok(timeout.map(|timeout| timeout.as_secs_f64()))
}

#[pyfunction]
pub fn set_team_timeout(py: Python<'_>, world: &World, team: usize, seconds: f64) -> PyResult<()> {
    let timeout = duration(seconds)?;
    world.call(py, |local| local.teams.get(Operation::TeamOf, team)?.set_timeout(timeout))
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
        let mut local = shared.local()?;
        local.teams.remove(number).into_iter().for_each(|team| local.teams.take_from_graphs(&team));
        drop(local);
        pe.destroy(team)
    })
}

/// Leaves the team's slot to a later split, and does not communicate.
#[pyfunction]
pub fn drop_team(py: Python<'_>, world: &World, number: usize) {
    py.detach(|| drop(world.0.local().map(|mut local| local.teams.remove(number))));
}
