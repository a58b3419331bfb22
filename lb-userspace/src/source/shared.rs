//! The state that the watchers fill and the agent drains, and the rule for when it is complete.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::item::Kind;
use super::store::Store;
use crate::config::{Config, DetectLocal};

/// How long the first update waits for the Node's addresses and the Pods' weights, once Services and slices are in.
const NODE_PATIENCE: Duration = Duration::from_secs(30);
/// The same for ServiceCIDRs, which the agent can do without.
const CIDR_PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Shared {
    state: Mutex<State>,
    pub changed: Notify,
    pub peers_may_have_changed: Notify,
    pub reload_requested: Notify,
}

pub(super) struct State {
    pub store: Store,
    /// The address that the API server gives as its own, if the agent has had to ask.
    pub advertised: Option<SocketAddr>,
    /// Which kinds are not being followed, since a request has failed.
    pub lost: [bool; Kind::ALL.len()],
    /// For each manifest file that is rejected in whole or in part, its first error.
    pub rejections: Vec<String>,
    /// When each kind was first listed in full, or found to be unavailable.
    listed: [Option<Instant>; Kind::ALL.len()],
    needs_pod_cidrs: bool,
    needs_node: bool,
    needs_pods: bool,
}

/// Whether the first update may go out.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    Ready,
    /// It may, although the Node's addresses are unknown.
    WithoutNode,
    /// It waits for the thing named, at most until the time given.
    Waiting(&'static str, Option<Instant>),
}

impl Shared {
    pub fn new(config: &Config) -> Self {
        let state = State {
            store: Store::new(config),
            advertised: None,
            lost: [false; _],
            rejections: Vec::new(),
            listed: [None; _],
            needs_pod_cidrs: config.detect_local == DetectLocal::NodeCidr,
            needs_node: config.manifests.is_none(),
            needs_pods: config.pod_weights,
        };
        Self {
            state: Mutex::new(state),
            changed: Notify::new(),
            peers_may_have_changed: Notify::new(),
            reload_requested: Notify::new(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes changes that the agent sees together, and wakes it.
    pub fn edit(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        if state.store.has_dsr() {
            self.peers_may_have_changed.notify_one();
        }
        drop(state);
        self.changed.notify_one();
    }
}

impl State {
    pub fn mark_listed(&mut self, kind: Kind) {
        self.listed[kind as usize].get_or_insert_with(Instant::now);
    }

    pub fn is_listed(&self, kind: Kind) -> bool {
        self.listed[kind as usize].is_some()
    }

    pub fn readiness(&self, now: Instant) -> Readiness {
        let [Some(services), Some(slices), node_listed, cidrs_listed, pods_listed] = self.listed else {
            return Readiness::Waiting("the full list of Services and EndpointSlices", None);
        };
        let (since, node) = (services.max(slices), self.store.node());
        let lacks_node = self.needs_node && (node_listed.is_none() || node.addresses.is_empty());
        if self.needs_pod_cidrs && node.pod_cidrs.is_empty() {
            Readiness::Waiting(
                "the Node's spec.podCIDRs, which the NodeCIDR mode of local traffic detection needs",
                None,
            )
        } else if self.needs_pods && pods_listed.is_none() && now < since + NODE_PATIENCE {
            Readiness::Waiting("the list of Pods that have weights", Some(since + NODE_PATIENCE))
        } else if cidrs_listed.is_none() && now < since + CIDR_PATIENCE {
            Readiness::Waiting("the list of ServiceCIDRs", Some(since + CIDR_PATIENCE))
        } else if lacks_node && now < since + NODE_PATIENCE {
            Readiness::Waiting("the Node and its addresses", Some(since + NODE_PATIENCE))
        } else if lacks_node {
            Readiness::WithoutNode
        } else {
            Readiness::Ready
        }
    }
}
