//! Reads the Nodes that have endpoints of a Service with DSR, one by one.
//!
//! A watch of all Nodes would send every node each one's status. A Node's address hardly ever changes, so each is read
//! when it is first needed, and then seldom.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::backoff::Backoff;
use super::failure::Failure;
use super::servers::Servers;
use crate::source::peers::NodeName;
use crate::source::shared::Shared;
use crate::source::wire;

const PATIENCE: Duration = Duration::from_secs(10);
/// When a Node is read again, on average: one that has addresses, and any other.
const REFRESH: Duration = Duration::from_secs(30 * 60);
const RETRY: Duration = Duration::from_secs(10);
/// Changes that come within this time are looked at together.
const BATCHING: Duration = Duration::from_millis(20);

pub(super) async fn follow(servers: Arc<Servers>, shared: Arc<Shared>) {
    let (mut due, mut backoff) = (HashMap::<NodeName, Instant>::new(), Backoff::new());
    loop {
        let wanted = shared.lock().store.wanted_peers();
        due.retain(|node, _| wanted.contains(node));
        for node in wanted {
            if due.get(&node).is_some_and(|&time| Instant::now() < time) {
                continue;
            }
            let rest = match read(&servers, &node).await {
                Ok(addresses) => {
                    let rest = if addresses.is_empty() { RETRY } else { REFRESH };
                    shared.edit(|state| state.store.set_peer(node.to_string(), addresses));
                    rest
                }
                Err(failure) => {
                    warn!(
                        "cannot read the Node {node}, so its backends may use NAT instead of DSR: {failure}"
                    );
                    sleep(backoff.next_pause(failure.retry_after())).await;
                    break;
                }
            };
            due.insert(node, Instant::now() + rest.mul_f64(0.5 + fastrand::f64()));
        }
        let _ = timeout(RETRY, shared.peers_may_have_changed.notified()).await;
        sleep(BATCHING).await;
    }
}

async fn read(servers: &Servers, node: &str) -> Result<Vec<IpAddr>, Failure> {
    // With this version the server answers from its cache.
    let path = format!("/api/v1/nodes/{node}?resourceVersion=0");
    match servers.current().get_json::<wire::Node>(&path, PATIENCE).await {
        Ok(node) => Ok(node.addresses()),
        Err(failure) if failure.status() == Some(StatusCode::NOT_FOUND) => Ok(Vec::new()),
        Err(failure) => Err(failure),
    }
}
