//! The variables from which PyTorch's `env://` starts, as torchrun would set them.

use std::env;
use std::net::{Ipv4Addr, TcpListener};

use super::placement::is_set;

#[derive(Debug)]
pub(super) struct Variables {
    common: Vec<(&'static str, String)>,
    /// PEs that share a GPU share a local rank, since programs take it for their GPU's number.
    local_ranks: usize,
}

impl Variables {
    /// `None` if the user has set a rank or a size, which describe another job.
    pub fn plan(n_pes: usize, gpus: usize) -> Option<Self> {
        let is_nested = |(theirs, ours)| env::var_os(theirs) == env::var_os(ours);
        let pairs = [("RANK", "ANYSHMEM_RANK"), ("WORLD_SIZE", "ANYSHMEM_N_PES")];
        if pairs.into_iter().any(|pair| is_set(pair.0) && !is_nested(pair)) {
            return None;
        }
        let mut common = vec![("WORLD_SIZE", n_pes.to_string())];
        if !is_set("MASTER_ADDR") {
            common.push(("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()));
        }
        // A port that came with a rank is that of an `anyshmem run` around this one.
        if (is_set("RANK") || !is_set("MASTER_PORT"))
            && let Ok(free) =
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| it.local_addr())
        {
            common.push(("MASTER_PORT", free.port().to_string()));
        }
        Some(Self { common, local_ranks: if gpus == 0 { n_pes } else { gpus } })
    }

    pub fn of(&self, rank: usize) -> impl Iterator<Item = (&'static str, String)> {
        let own = [("RANK", rank), ("LOCAL_RANK", rank % self.local_ranks)];
        own.into_iter().map(|(name, value)| (name, value.to_string())).chain(self.common.clone())
    }
}
