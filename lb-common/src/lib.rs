//! The contract between the BPF programs and user space: every record that a map holds.
//!
//! The maps are pinned and outlive the binaries, so a change to the size or meaning of anything here
//! needs a new [`LAYOUT_VERSION`] and a migration. Records have no padding, since the kernel hashes
//! every byte of a key, and hold no `bool` or enum, since a map can hold any bits.
#![no_std]

#[macro_use]
mod macros;

mod addr;
mod backend_status;
mod catalog;
mod conntrack;
pub mod control;
mod counter;
pub mod eviction;
mod failures;
pub mod fingerprint;
mod flow;
mod forwarding;
pub mod hash;
pub mod maps;
mod nat;
mod node;
mod protocol;
mod scheduler;
mod service;
mod status;
mod text;
mod usage;

pub use addr::{Addr, Endpoint, Net, Port, Ports, Tuple};
pub use backend_status::{BackendState, BackendStatus, Ramp};
pub use catalog::{EmptyCause, EmptyPort, EmptyPortKey, PodKey, PodNames};
pub use conntrack::{ConntrackLease, Sequence};
pub use counter::{Counters, Event, Path, Reason, Trace};
pub use failures::{FailureCounts, FailureKind, LastRefusal};
pub use flow::{Exit, ExpiredFlow, Flow, FlowFlags, FlowKey, Hop, Role, State};
pub use forwarding::{DSR_TTL, Fallback, Forwarding, Location};
pub use nat::{BackendNumber, Nat, NatChoice, NatStatus};
pub use node::{AddressFlags, Device, DeviceFlags, LOOPBACK_IFINDEX, PortRange, Settings, SettingsFlags};
pub use protocol::Protocol;
pub use scheduler::Scheduler;
pub use service::{
    Backend, BackendChunk, ChunkKey, Frontend, FrontendFlags, FrontendKey, FrontendKind, Names, RangeKey,
    ServiceId, Set, TableChunk,
};
pub use status::{Handover, ManifestStatus, Status};
pub use usage::{Affinity, AffinityKey, Refusals, Suspect, Traffic, Usage, UsageKey};

/// The version of the pinned maps' layout.
pub const LAYOUT_VERSION: u32 = 3;

/// A second, in the unit of every time in the maps: nanoseconds of `CLOCK_MONOTONIC_COARSE`.
pub const SECOND: u64 = 1_000_000_000;

// A failure here means that a pinned layout changed.
const _: () = {
    assert!(size_of::<FlowKey>() == 40 && size_of::<Flow>() == 160);
    assert!(core::mem::offset_of!(Flow, sequence) == Flow::LAYOUT_1_SIZE);
    assert!(size_of::<FrontendKey>() == 24 && size_of::<Frontend>() == 96);
    assert!(
        size_of::<ChunkKey>() == 16 && size_of::<BackendChunk>() == 192 && size_of::<TableChunk>() == 384
    );
    assert!(size_of::<UsageKey>() == 32 && size_of::<Usage>() == 80);
    assert!(size_of::<AffinityKey>() == 32 && size_of::<Affinity>() == 32);
    assert!(size_of::<Device>() == 56 && size_of::<Settings>() == 432 && size_of::<Counters>() == 416);
    assert!(size_of::<RangeKey>() == 28 && size_of::<Names>() == 192 && size_of::<Status>() == 128);
    assert!(size_of::<NatStatus>() == 520 && size_of::<ExpiredFlow>() == 32 && size_of::<Location>() == 16);
    assert!(
        size_of::<BackendStatus>() == 96 && size_of::<Refusals>() == 16 && size_of::<ManifestStatus>() == 516
    );
    assert!(size_of::<FailureCounts>() == 32 && size_of::<LastRefusal>() == 16);
    assert!(size_of::<PodKey>() == 24 && size_of::<PodNames>() == 176);
    assert!(size_of::<EmptyPortKey>() == 16 && size_of::<EmptyPort>() == 8);
};
