//! The cases. Each is free of races under the memory model, and leaves nothing in flight.

mod any_teams;
mod atomics;
mod collectives;
mod drops;
mod failures;
mod graphs;
mod host_memory;
mod kernels;
mod limits;
mod memory;
mod messages;
mod norm;
mod order;
mod ordinary;
mod ordinary_transfers;
mod reductions;
mod refusals;
mod scoped_kernels;
mod signals;
mod sized;
mod streams;
mod stress;
mod teams;
mod tensors;
mod transfers;
mod uneven;
mod world;

use shmem_api::{Operation, Pod, Shmem, Zeroable};

use crate::case::Case;

/// The simplest come first, so that the first failure is the most telling. Those that end their
/// world come last.
pub(crate) fn all<B: Shmem>() -> Vec<Case<B>> {
    let modules = [
        memory::cases,
        host_memory::cases,
        transfers::cases,
        ordinary_transfers::cases,
        signals::cases,
        atomics::cases,
        streams::cases,
        collectives::cases,
        reductions::cases,
        ordinary::cases,
        norm::cases,
        uneven::cases,
        sized::cases,
        teams::cases,
        any_teams::cases,
        messages::cases,
        tensors::cases,
        graphs::cases,
        order::cases,
        drops::cases,
        refusals::cases,
        stress::cases,
        world::cases,
        limits::cases,
        kernels::cases,
        scoped_kernels::cases,
        failures::cases,
    ];
    modules.into_iter().flat_map(|cases| cases()).collect()
}

/// A user's own type, whose size is no power of two.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[bytemuck(crate = "shmem_api::bytemuck")]
#[repr(C)]
struct Token {
    id: u32,
    weight: f32,
    experts: [u16; 2],
}

/// One that is not aligned either.
type Pixel = [u8; 3];

/// What a batch of [`Kind::EACH`](crate::batch::Kind::EACH) needs.
const COLLECTIVES: [Operation; 5] = [
    Operation::Broadcast,
    Operation::AllGather,
    Operation::AllToAll,
    Operation::ReduceScatter,
    Operation::AllReduce,
];
