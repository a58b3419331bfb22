//! The node's own networking: devices, addresses, routes and sysctls.
//!
//! It has the netlink client, and knows nothing of BPF programs or of Kubernetes objects.

pub(crate) mod addresses;
pub(crate) mod cache;
pub(crate) mod conntrack;
mod events;
mod gateways;
pub mod inspect;
mod inventory;
pub(crate) mod ipset;
pub(crate) mod kernel;
pub(crate) mod links;
pub(crate) mod local_routes;
mod loopback;
mod neighbours;
pub(crate) mod netlink;
mod own_device;
pub(crate) mod policies;
mod process;
mod routes;
mod rules;
mod service_routes;
pub(crate) mod sockets;
pub(crate) mod subscription;
pub mod sysctl;
pub(crate) mod tc;
mod undo;
mod vlans;
pub(crate) mod xdp;

use std::mem;

use anyhow::{Context, Result};

use self::{cache::NetlinkCache, events::Events, service_routes::ServiceRoutes, undo::Undo};
pub use self::{
    inventory::{Address, Hooked, Inventory, Link},
    process::{Lock, lock, raise_file_limit, set_oom_score},
    rules::ServicePort,
    service_routes::Destinations,
    sysctl::local_port_range,
};
pub(crate) use self::{
    links::exists,
    netlink::{Error as NetlinkError, Netlink},
};
pub use crate::compat::host::*;

/// The network namespace that the calling thread is in.
///
/// The kernel answers a netlink request inside the system call that sends it, which may wait for the rtnl lock.
/// So only [`changed`](Self::changed) ever yields, and every method is cancel-safe.
pub struct Host {
    netlink: Netlink,
    events: Events,
    cache: NetlinkCache,
    service_routes: ServiceRoutes,
    /// Events were read that [`changed`](Self::changed) has not announced yet.
    unannounced: bool,
}

impl Host {
    /// Subscribes to changes. Needs a runtime, and no privilege.
    pub(crate) fn subscribe() -> Result<Self> {
        Ok(Self {
            netlink: Netlink::route().context("cannot open a netlink socket")?,
            events: Events::subscribe().context("cannot subscribe to network changes")?,
            cache: NetlinkCache::default(),
            service_routes: ServiceRoutes::default(),
            unannounced: false,
        })
    }

    /// Waits until something may have changed. A burst of changes wakes the caller once.
    pub async fn changed(&mut self) {
        while !self.take_changes() {
            self.events.arrival().await;
        }
    }

    /// Like [`changed`](Self::changed), but says at once whether something may have changed.
    pub(crate) fn take_changes(&mut self) -> bool {
        self.absorb_events();
        mem::take(&mut self.unannounced)
    }

    /// The devices and addresses as they are now. Reads only the tables that changed.
    pub(crate) fn read_inventory(&mut self) -> Result<Inventory> {
        self.refresh()?;
        Ok(Inventory::of(&self.cache))
    }

    /// Creates or repairs the agent's device, and returns its index. Call it after every change.
    pub(crate) fn sync_own_device(&mut self) -> Result<u32> {
        own_device::ensure(&mut self.netlink)
    }

    /// Has `lo` accept what the datapath hands to the stack. Call it after every change too, since
    /// `sysctl --system` may rewrite the `rp_filter` of every device.
    pub(crate) fn sync_loopback(&mut self) -> Result<()> {
        loopback::open(&mut self.netlink)
    }

    /// Routes those of `wanted` through the agent's device for which the node's own packets might
    /// otherwise reach no egress hook. Call it after every change.
    pub(crate) fn sync_service_routes(&mut self, wanted: Destinations<'_>) -> Result<()> {
        self.refresh()?;
        self.service_routes.sync(&mut self.netlink, &self.cache, wanted)
    }

    /// Whether a gateway's silence or return calls for [`route_services`](Self::route_services). Ask every second.
    pub fn gateways_have_changed(&mut self) -> bool {
        self.service_routes.gateways.poll(&mut self.netlink)
    }

    /// Removes the agent's device with its routes and rules, and restores the sysctls of `lo` and the fast path.
    pub(crate) fn undo_changes(&mut self) -> Result<()> {
        // The device holds the old values, so it stays until they are back.
        sysctl::restore(&Undo::load(&mut self.netlink)?);
        self.undo_network_changes()
    }

    /// The same, but it leaves conntrack's sysctls as they are.
    pub(crate) fn undo_network_changes(&mut self) -> Result<()> {
        let undo = Undo::load(&mut self.netlink)?;
        loopback::restore(&mut self.netlink, &undo)?;
        rules::delete_ours(&mut self.netlink).context("cannot remove the routing rules")?;
        local_routes::delete_all(&mut self.netlink).context("cannot remove the local routes")?;
        own_device::remove(&mut self.netlink)
    }

    /// The socket, and the kernel's tables as they are now.
    pub(crate) fn refreshed(&mut self) -> Result<(&mut Netlink, &NetlinkCache)> {
        self.refresh()?;
        Ok((&mut self.netlink, &self.cache))
    }

    fn refresh(&mut self) -> Result<()> {
        self.absorb_events();
        self.cache.refresh(&mut self.netlink).context("cannot read the node's network configuration")
    }

    fn absorb_events(&mut self) {
        self.events.drain(|event| {
            self.unannounced |= self.cache.notice(&event);
            self.unannounced |= self.service_routes.notice(&event);
        });
    }
}
