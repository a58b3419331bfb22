//! What kube-proxy leaves on a node: finding it, and removing it.

mod frontends;
mod inspect;
mod ipvs;
mod leftovers;
mod ownership;
mod retire;

pub(crate) use self::{
    frontends::{frontends, has_masquerade_rules},
    leftovers::Leftovers,
    retire::retire_ipvs,
};
pub use self::{inspect::IpvsMode, retire::IpvsLeftovers};
