//! What the agent says about itself, for `lbctl` and for the next agent.

use bytemuck::{Pod, Zeroable};

use crate::text;

/// The one value of the `status` map. No program reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Status {
    /// The [`LAYOUT_VERSION`](crate::LAYOUT_VERSION) of the maps. It comes first in every layout.
    pub layout: u32,
    /// How many faults the agent's health check names.
    pub faults: u32,
    /// The agent's version, padded with zeros.
    pub version: [u8; 32],
    /// When the agent started, in seconds since 1970.
    pub started: u64,
    /// When the maps were last known to match the cluster, in seconds since 1970. Zero before the first sync.
    pub synced: u64,
    /// The seconds between its checks.
    pub sync_period: u32,
    /// Its `--max-flows`.
    pub max_flows: u32,
    /// Its `--max-frontends`.
    pub max_frontends: u32,
    /// Its `--max-backends`.
    pub max_backends: u32,
    /// How many Services it serves.
    pub services: u32,
    /// How many frontends count towards the limit.
    pub frontends: u32,
    /// How many backends count towards the limit.
    pub backends: u32,
    /// How many Services have a change that a limit holds back.
    pub refused: u32,
    /// The first word holds the [`handover`](Self::handover). The others are zero.
    pub reserved: [u64; 5],
}

/// What the agent does about kube-proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handover {
    /// It leaves kube-proxy's rules to the operator.
    Manual = 0,
    /// It removes them.
    FromKubeProxy = 1,
    /// It is giving the node back, so those rules are in use.
    ToKubeProxy = 2,
}

impl Status {
    /// What the agent does about kube-proxy.
    pub const fn handover(&self) -> Handover {
        match self.reserved[0] {
            1 => Handover::FromKubeProxy,
            2 => Handover::ToKubeProxy,
            _ => Handover::Manual,
        }
    }

    /// Stores it.
    pub const fn set_handover(&mut self, handover: Handover) {
        self.reserved[0] = handover as u64;
    }

    /// The agent's version.
    pub fn version(&self) -> &str {
        text::read(&self.version)
    }

    /// Stores as much of `version` as fits.
    pub fn set_version(&mut self, version: &str) {
        self.version = text::padded(version);
    }
}

/// The one value of the `manifests` map. No program reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ManifestStatus {
    /// How many manifest files the agent has rejected, in whole or in part.
    pub rejected: u32,
    error: [u8; 512],
}

impl ManifestStatus {
    /// Stores as much of `first_error` as fits.
    pub fn new(rejected: u32, first_error: &str) -> Self {
        Self { rejected, error: text::padded(first_error) }
    }

    /// What is wrong with the first of them.
    pub fn first_error(&self) -> &str {
        text::read(&self.error)
    }
}
