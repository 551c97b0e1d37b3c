//! Describes a job in the terms that PMIx clients, Open MPI among them, ask for.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tagweave_pmix_sys as sys;

use super::{ELASTIC, HOSTED};
use crate::value::{Info, Value};

/// The processes of one launch, all on this machine.
#[derive(Clone, Debug)]
pub struct JobPlan {
    /// Its programs, whose ranks follow each other.
    pub parts: Vec<Part>,
    /// This machine's name.
    pub host: String,
    /// How many nodes the machine is made to look like, from one to the number of ranks.
    pub nodes: u32,
    /// Whether the launcher starts more processes on request.
    pub elastic: bool,
}

/// The ranks that run one program.
#[derive(Clone, Debug)]
pub struct Part {
    /// The name of their process set, if they have one.
    pub name: Option<String>,
    /// How many they are.
    pub size: u32,
}

/// Says why a process set cannot have this name, if it cannot.
pub fn check_set_name(name: &str) -> Result<(), &'static str> {
    if name.is_empty() || name.contains([',', '\0']) {
        Err("PMIx takes neither an empty name nor one with a comma")
    } else if name.to_ascii_lowercase().starts_with("mpi://") {
        Err("names that start with mpi:// belong to MPI")
    } else {
        Ok(())
    }
}

impl JobPlan {
    /// The most ranks in a job: PMIx counts those of one node in 16 bits.
    pub const MAX_SIZE: u32 = u16::MAX as u32;

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.parts.iter().map(|part| part.size).sum()
    }

    /// Each part with its ranks.
    pub(super) fn ranks_by_part(&self) -> impl Iterator<Item = (&Part, Range<u32>)> {
        self.parts.iter().scan(0, |next, part| {
            let first = *next;
            *next += part.size;
            Some((part, first..*next))
        })
    }

    /// Nodes hold blocks of ranks whose sizes differ by at most one.
    pub(super) fn node_of(&self, rank: u32) -> u32 {
        rank * self.nodes / self.size()
    }

    fn ranks_on(&self, node: u32) -> Range<u32> {
        let first = |node: u32| (node * self.size()).div_ceil(self.nodes);
        first(node)..first(node + 1)
    }

    /// The first node keeps the machine's name, under which the server knows itself.
    pub(super) fn node_name(&self, node: u32) -> String {
        if node == 0 { self.host.clone() } else { format!("node{node}-{}", self.host) }
    }

    /// What `PMIx_server_register_nspace` takes. PMIx derives each node's facts from the maps.
    pub(super) fn describe(&self, folder: &Path) -> Vec<Info> {
        let per_node = |text: &dyn Fn(u32) -> String, separator| {
            Value::text((0..self.nodes).map(text).collect::<Vec<_>>().join(separator))
        };
        let ranks =
            |node| self.ranks_on(node).map(|rank| rank.to_string()).collect::<Vec<_>>().join(",");
        let folder = Value::text(folder.as_os_str().as_bytes());
        let mut infos = vec![
            Info::flag(HOSTED),
            Info::new(ELASTIC, Value::Flag(self.elastic)),
            Info::new(sys::PMIX_JOB_SIZE, Value::U32(self.size())),
            Info::new(sys::PMIX_UNIV_SIZE, Value::U32(self.size())),
            Info::new(sys::PMIX_MAX_PROCS, Value::U32(self.size())),
            Info::new(sys::PMIX_JOB_NUM_APPS, Value::U32(self.parts.len() as u32)),
            Info::new(sys::PMIX_NUM_NODES, Value::U32(self.nodes)),
            Info::new(sys::PMIX_NODE_MAP, per_node(&|node| self.node_name(node), ",")),
            Info::new(sys::PMIX_PROC_MAP, per_node(&ranks, ";")),
            Info::new(sys::PMIX_TMPDIR, folder.clone()),
            Info::new(sys::PMIX_NSDIR, folder),
            Info::flag(sys::PMIX_TDIR_RMCLEAN),
        ];
        for (number, (part, ranks)) in (0..).zip(self.ranks_by_part()) {
            let number = Info::new(sys::PMIX_APPNUM, Value::U32(number));
            let facts = vec![
                number.clone(),
                Info::new(sys::PMIX_APP_SIZE, Value::U32(part.size)),
                Info::new(sys::PMIX_APPLDR, Value::Rank(ranks.start)),
            ];
            infos.push(Info::new(sys::PMIX_APP_INFO_ARRAY, Value::Infos(facts)));
            for rank in ranks.clone() {
                let mut facts = self.place(rank);
                facts.extend([
                    number.clone(),
                    Info::new(sys::PMIX_APP_RANK, Value::Rank(rank - ranks.start)),
                ]);
                let name = part.name.as_ref().map(Value::text);
                facts.extend(name.map(|name| Info::new(sys::PMIX_PSET_NAME, name)));
                infos.push(Info::new(sys::PMIX_PROC_DATA, Value::Infos(facts)));
            }
        }
        infos
    }

    fn place(&self, rank: u32) -> Vec<Info> {
        let node = self.node_of(rank);
        vec![
            // PMIx takes the first entry to say whom the others describe.
            Info::new(sys::PMIX_RANK, Value::Rank(rank)),
            Info::new(sys::PMIX_GLOBAL_RANK, Value::Rank(rank)),
            Info::new(sys::PMIX_LOCAL_RANK, Value::U16((rank - self.ranks_on(node).start) as u16)),
            // Open MPI names files by this number, so it is unique on the real machine.
            Info::new(sys::PMIX_NODE_RANK, Value::U16(rank as u16)),
            Info::new(sys::PMIX_NODEID, Value::U32(node)),
            Info::new(sys::PMIX_HOSTNAME, Value::text(self.node_name(node))),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_gets_a_block_of_nearly_the_same_size() {
        for (size, nodes) in (1..20).flat_map(|size| (1..=size).map(move |nodes| (size, nodes))) {
            let parts = vec![Part { name: None, size }];
            let plan = JobPlan { parts, host: "here".into(), nodes, elastic: false };
            assert!((0..size).all(|rank| plan.ranks_on(plan.node_of(rank)).contains(&rank)));
            let sizes = (0..nodes).map(|node| plan.ranks_on(node).len() as u32);
            assert!(sizes.clone().all(|len| len == size / nodes || len == size.div_ceil(nodes)));
            assert_eq!(sizes.sum::<u32>(), size);
        }
    }
}
