//! A team's members, grouped by host.
//!
//! A *host* is here a set of PEs that all map each other. The members that have the same index on their hosts
//! form a *rail*, along which data crosses. There are as many rails as the smallest host has members, so larger
//! hosts have further *layers* of members, which take turns at the rails.

use std::collections::HashMap;

#[derive(Clone, Debug)]
pub(crate) struct Hosts {
    /// Team ranks, host by host. Hosts come in the order of their first members.
    pub ranks: Vec<usize>,
    /// Where each host begins in `ranks`, and where the last one ends.
    pub starts: Vec<usize>,
    /// By team rank: its host, and its index there.
    pub places: Vec<(usize, usize)>,
    pub rails: usize,
    /// The most members on one host.
    pub widest: usize,
}

impl Hosts {
    /// `names` tell the members' hosts apart.
    pub fn new(names: impl IntoIterator<Item = u64>) -> Self {
        let (mut numbers, mut groups) = (HashMap::new(), Vec::<Vec<usize>>::new());
        let place = |(rank, name)| {
            let host = *numbers.entry(name).or_insert(groups.len());
            groups.resize(groups.len().max(host + 1), Vec::new());
            groups[host].push(rank);
            (host, groups[host].len() - 1)
        };
        let places = names.into_iter().enumerate().map(place).collect();
        let sizes = || groups.iter().map(Vec::len);
        let ends = sizes().scan(0, |end, size| Some(*end + size).inspect(|&next| *end = next));
        Self {
            ranks: groups.concat(),
            starts: [0].into_iter().chain(ends).collect(),
            places,
            rails: sizes().min().unwrap_or(0),
            widest: sizes().max().unwrap_or(0),
        }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn layers(&self) -> usize {
        self.widest.div_ceil(self.rails)
    }

    /// The team ranks on a host.
    pub fn on(&self, host: usize) -> &[usize] {
        &self.ranks[self.starts[host]..self.starts[host + 1]]
    }

    /// The team ranks of those that have this index on their hosts.
    pub fn rail(&self, index: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.count()).filter_map(move |host| self.on(host).get(index).copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_in_any_order_keep_it_within_their_hosts() {
        let hosts = Hosts::new([7, 3, 7, 7, 3, 9, 9, 7, 7]);
        assert_eq!([0, 1, 2].map(|host| hosts.on(host)), [&[0, 2, 3, 7, 8][..], &[1, 4], &[5, 6]]);
        assert_eq!((hosts.count(), hosts.rails, hosts.widest, hosts.layers()), (3, 2, 5, 3));
        assert_eq!((hosts.places[7], Vec::from_iter(hosts.rail(1))), ((0, 3), vec![2, 4, 6]));
    }
}
