//! What a Service costs, and whether there is room for it.

use std::ops::{Add, Sub};

use lb_common::{Frontend, hash};

/// The most table entries: those of 2,048 hash tables, which take 350 MiB.
const MAX_SLOTS: u64 = 2048 * hash::SLOTS as u64;

/// The least that [`Cost::endpoints_and_ranges_limit`] can be. The agent takes about 100 bytes for each.
const MIN_ENDPOINTS_AND_RANGES_LIMIT: u64 = 1 << 20;

/// Amounts of what is limited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Combinations of address, port and protocol.
    pub frontends: u64,
    /// Backends. Those of a Service's ports count once where the ports have the same set.
    pub backends: u64,
    /// Entries of the schedulers' tables.
    pub slots: u64,
}

impl Cost {
    /// The limits for `--max-frontends` and `--max-backends`.
    pub fn limits(frontends: u32, backends: u32) -> Self {
        Self { frontends: frontends.into(), backends: backends.into(), slots: MAX_SLOTS }
    }

    pub(super) fn of(frontends: &[Frontend]) -> Self {
        let mut sets: Vec<_> = frontends.iter().flat_map(|it| [it.cluster, it.local]).collect();
        sets.sort_unstable_by_key(|set| set.id);
        sets.dedup_by_key(|set| set.id);
        Self {
            frontends: frontends.len() as u64,
            backends: sets.iter().map(|set| u64::from(set.len)).sum(),
            slots: sets.iter().map(|set| u64::from(set.table_len)).sum(),
        }
    }

    /// Under these limits, the most endpoints and source ranges of one Service, summed over its ports.
    ///
    /// The maps hold them once for all ports that share them, but the agent holds them for each port.
    pub(super) fn endpoints_and_ranges_limit(self) -> u64 {
        self.backends.max(MIN_ENDPOINTS_AND_RANGES_LIMIT)
    }

    /// The larger of each amount.
    pub(super) fn max(self, other: Self) -> Self {
        Self {
            frontends: self.frontends.max(other.frontends),
            backends: self.backends.max(other.backends),
            slots: self.slots.max(other.slots),
        }
    }

    pub(super) fn is_anywhere_below(self, other: Self) -> bool {
        self.frontends < other.frontends || self.backends < other.backends || self.slots < other.slots
    }

    /// Why these limits keep a Service from going from `old` to `new`. What does not grow is always let in.
    pub(super) fn refusal(self, used: Self, old: Self, new: Self) -> Option<String> {
        let total = used - old + new;
        let exceeds = |part: fn(Self) -> u64| part(new) > part(old) && part(total) > part(self);
        let (limit, what, remedy) = if exceeds(|it| it.frontends) {
            (self.frontends, "Service addresses and ports", "raise --max-frontends")
        } else if exceeds(|it| it.backends) {
            (self.backends, "backends", "raise --max-backends")
        } else if exceeds(|it| it.slots) {
            (self.slots, "entries in scheduler tables", "use sh, dh or mh for fewer large Services")
        } else {
            return None;
        };
        Some(format!(
            "this node would have more than {limit} {what}, so the change to the \
             Service is not applied on it: {remedy}"
        ))
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            frontends: self.frontends + other.frontends,
            backends: self.backends + other.backends,
            slots: self.slots + other.slots,
        }
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            frontends: self.frontends - other.frontends,
            backends: self.backends - other.backends,
            slots: self.slots - other.slots,
        }
    }
}
