//! Clears the entries that the agent of layout 1 left in conntrack.
//!
//! That agent closed no entry after a reset, and raised `nf_conntrack_tcp_timeout_unacknowledged` to a day. The flows
//! behind such entries are long gone, and conntrack does not say that an entry has seen a reset.

use std::{collections::HashSet, io};

use anyhow::Result;
use lb_common::Endpoint;
use tracing::info;

use super::connections::Connections;
use crate::{
    datapath::Maps,
    host::{
        conntrack::{Change, Conntrack, Entry, Status, TcpState},
        sysctl::Timeouts,
    },
};

/// Up to this chance of having forgotten a non-Service connection, an unknown one is taken for a leak.
const ACCEPTABLE_DOUBT: f64 = 1.0 / 16.0;

pub(super) struct Leaks {
    /// The backends that have counters, and so have had a flow of this node.
    backends: HashSet<Endpoint>,
    /// Whether an entry that looks leaked may well be that of an idle connection straight to a backend.
    in_doubt: bool,
    deleted: usize,
    shortened: usize,
}

impl Leaks {
    pub fn new(maps: &Maps) -> io::Result<Self> {
        let mut backends = HashSet::new();
        maps.usage.scan(|key, _| backends.extend([key.backend]))?;
        let in_doubt = Connections::new(maps)?.chance_of_forgetting()? > ACCEPTABLE_DOUBT;
        Ok(Self { backends, in_doubt, deleted: 0, shortened: 0 })
    }

    /// Deals with an entry that has no flow.
    pub fn clear(
        &mut self,
        entry: &Entry,
        connections: &Connections,
        conntrack: &mut Conntrack,
        timeouts: &Timeouts,
    ) -> Result<()> {
        if entry.tcp_state != Some(TcpState::Established) || entry.timeout <= timeouts.unacknowledged {
            return Ok(());
        }
        // What netfilter translates has never taken the fast path.
        let looks_leaked = !entry.status.intersects(Status::SNAT | Status::DNAT)
            && self.backends.contains(&entry.key.tuple.receiver())
            && !connections.is_non_service(&entry.key.tuple)?;
        if looks_leaked && !self.in_doubt {
            self.deleted += 1;
            conntrack.delete(&entry.key, Some(entry.id))?;
        } else if looks_leaked || entry.has_unacknowledged_data {
            // If the connection is alive after all, its next packet restores the timeout.
            self.shortened += 1;
            conntrack.change(&entry.key, Change::Timeout(timeouts.unacknowledged))?;
        }
        Ok(())
    }

    pub fn log(&self) {
        let Self { deleted, shortened, .. } = self;
        info!(
            "deleted {deleted} conntrack entries that the previous version leaked, \
             and shortened the timeout of {shortened} more"
        );
    }
}
