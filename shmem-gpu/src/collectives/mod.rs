//! Collectives on a stream: planning one, and queueing it in its team's turn.
//!
//! # Safety
//! For every unsafe function below this module: the stream and the team are live, the typed layer has
//! checked the arguments, and the memory that they name stays allocated until the stream has passed.

mod algorithm;
mod algorithms;
mod direct;
mod exchange;
mod nccl;
mod norm;
mod operator;
mod queue;
mod sizes;
mod source;
mod tiling;
mod turns;

pub(crate) use algorithm::{Kind, Request, TeamFacts};
pub(crate) use algorithms::{forced_row, support};
pub(crate) use nccl::Communicators;
pub(crate) use queue::Collectives;
pub(crate) use source::{direct_sources, exchange_source};
