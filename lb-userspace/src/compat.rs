//! The paths, names and signatures under which items were first released.

/// Re-exported by [`crate::host`].
pub mod host {
    use anyhow::Result;
    use ipnet::IpNet;

    pub use crate::{firewall, kube_proxy::IpvsLeftovers};
    use crate::{
        host::{Destinations, Host, Inventory},
        kube_proxy,
    };

    /// None of these yields.
    impl Host {
        /// Subscribes to changes. Needs no privilege.
        pub async fn connect() -> Result<Self> {
            Self::subscribe()
        }

        /// The devices and addresses as they are now.
        pub async fn inventory(&mut self) -> Result<Inventory> {
            self.read_inventory()
        }

        /// Creates or repairs the agent's device, and returns its index.
        pub async fn ensure_own_device(&mut self) -> Result<u32> {
            self.sync_own_device()
        }

        /// Has `lo` accept what the datapath hands to the stack.
        pub async fn open_loopback(&mut self) -> Result<()> {
            self.sync_loopback()
        }

        /// Routes those of `wanted` through the agent's device that would otherwise reach no egress hook.
        pub async fn route_services(&mut self, wanted: Destinations<'_>) -> Result<()> {
            self.sync_service_routes(wanted)
        }

        /// Takes the next step in retiring what kube-proxy's IPVS mode left outside `excluded`.
        pub async fn leave_ipvs(&mut self, excluded: &[IpNet]) -> Result<IpvsLeftovers> {
            kube_proxy::retire_ipvs(self, excluded)
        }

        /// Removes the agent's device with its routes and rules, and restores the sysctls.
        pub async fn cleanup(&mut self) -> Result<()> {
            self.undo_changes()
        }
    }
}

/// Re-exported by [`crate::host::inspect`].
pub mod inspect {
    pub use crate::kube_proxy::IpvsMode;
}

/// Re-exported by [`crate::http`].
pub mod http {
    use anyhow::Result;

    pub use crate::http::HttpServers as Surface;
    use crate::{config::Config, http::HttpServers};

    impl HttpServers {
        /// Starts serving. It does not yield.
        pub async fn start(config: &Config) -> Result<Self> {
            Self::listen(config)
        }
    }
}
