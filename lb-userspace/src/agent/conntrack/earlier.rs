//! Tells a new datapath of the connections that are older than it is.
//!
//! kube-proxy's connections reach the same backends as flows do, and from the same address of the node. The datapath
//! learns of a connection from its packets, so it could give an idle one's source port to a flow, and break both.

use anyhow::Result;
use lb_common::{FlowKey, Protocol, fingerprint, hash};

use crate::{
    datapath::{Map, Maps},
    host::conntrack::{Conntrack, Status},
};

/// Gives a fingerprint to each connection that conntrack knows, as its server sees it.
pub fn record_connections(maps: &Maps) -> Result<()> {
    let (mut open, mut closed) = (Vec::new(), Vec::new());
    Conntrack::connect()?.scan(Status::ASSURED, |entry| {
        // The next datagram of a UDP flow opens a flow of its own.
        if entry.reply.protocol != Protocol::Udp as u8 {
            // A server may still remember a closed connection, and would not accept a SYN in its place.
            let list = if entry.tcp_state.is_some() { &mut open } else { &mut closed };
            list.push(hash::flow(&FlowKey::of(&entry.reply)));
        }
    })?;
    // Where two want one slot, the later stays.
    let entries = closed.into_iter().chain(open).map(|hash| (fingerprint::slot(hash), fingerprint::of(hash)));
    Ok(Map::<u32, u64>::new(maps.direct.clone())?.put_all(entries)?)
}
