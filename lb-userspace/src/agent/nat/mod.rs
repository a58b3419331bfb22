//! Puts BPF NAT or netfilter NAT in force, and keeps the nftables tables that the second needs.
//!
//! | In force | Tables | When |
//! | --- | --- | --- |
//! | BPF | None | |
//! | Netfilter | Whole | |
//! | BPF | Draining: they leave the node's new connections alone | Until netfilter's last connection has ended |

mod choice;
mod layout;
mod node_traffic;
mod numbers;
mod table;
mod tables;
mod upcoming;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use lb_common::{Handover, Nat, NatChoice, NatStatus, Net, SettingsFlags};
use tracing::{info, warn};

pub(super) use self::tables::{Written, delete as delete_tables};
use self::{
    choice::{Choice, Decision},
    layout::Layout,
    tables::{Shape, Tables},
    upcoming::{Extent, Upcoming},
};
use super::faults::Faults;
use crate::{
    config::{Config, Mode, Phase},
    datapath::Maps,
    model::{Family, printable},
    plan::Writes,
};

/// How often to look whether someone has flushed the tables.
pub(super) const CHECK_PERIOD: Duration = Duration::from_millis(200);
/// How long to wait after the tables could not be built.
const RETRY_PERIOD: Duration = Duration::from_secs(2);
/// How long the numbers of backends that have gone may linger. Finding them reads all backends.
const GARBAGE_PERIOD: Duration = Duration::from_secs(5);

/// What has been done to the tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    /// There are none.
    None,
    Updated,
    /// They are new, so conntrack may have entries from a time when they were missing.
    Built,
}

pub(super) struct NatState {
    choice: Choice,
    /// Whether kube-proxy is about to start in IPVS mode. It creates each virtual server before that server's backends,
    /// and IPVS refuses the node's own connections in between, unless netfilter has translated them first.
    awaits_ipvs: bool,
    /// What the `nat` map says, once this agent has written it.
    published: Option<Decision>,
    /// `None` while there are none, or they must be built again.
    tables: Option<Tables>,
    /// Whether the kernel may have tables.
    has_tables: bool,
    /// Since when BPF NAT has been in force again.
    draining_since: Option<Instant>,
    /// Why the tables could not be built, and when.
    failure: Option<(String, Instant)>,
    /// Since when some backend may have had a number that it no longer needs.
    garbage_since: Option<Instant>,
    masquerade_all: bool,
    seed: u64,
}

impl NatState {
    /// Goes on from what the last agent has left.
    pub fn new(config: &Config, handover: Handover, maps: &Maps) -> Result<Self> {
        let status = maps.nat_status()?.context("the BPF map `nat` is missing")?;
        let mut hasher = DefaultHasher::new();
        config.node_name.hash(&mut hasher);
        Ok(Self {
            choice: Choice::new(
                config.nat,
                Decision { nat: status.in_force(), cause: status.cause().into() },
            ),
            awaits_ipvs: handover == Handover::ToKubeProxy
                && config.phase == Phase::WaitingForKubeProxy
                && config.mode == Mode::Ipvs,
            published: None,
            tables: None,
            has_tables: tables::any_exists(),
            draining_since: None,
            failure: None,
            garbage_since: None,
            masquerade_all: config.masquerade_all,
            seed: hasher.finish(),
        })
    }

    /// Takes in the node's rules that need netfilter NAT. They count from the next [`prepare`](Self::prepare).
    pub fn set_rules(&mut self, rules: &[String]) {
        let ipvs = self.awaits_ipvs.then(|| "kube-proxy is starting in IPVS mode".to_owned());
        self.choice.set_rules(&[rules, ipvs.as_slice()].concat(), Instant::now());
    }

    /// Whether BPF NAT is in force only because no rule needs the other.
    pub fn is_open_to_rules(&self) -> bool {
        self.choice.configured == NatChoice::Auto && self.choice.decide(Instant::now()).nat == Nat::Bpf
    }

    /// Takes in rules that are about to need netfilter NAT. It lapses unless [`set_rules`](Self::set_rules) confirms one.
    pub fn anticipate(&mut self, rules: &[String]) {
        self.set_rules(rules);
        self.set_rules(&[]);
    }

    pub fn has_tables(&self) -> bool {
        self.has_tables
    }

    /// Puts the right NAT in force, and gives nftables all that `writes` is about to give the datapath.
    ///
    /// If nftables fails, BPF NAT serves in its place, and [`add_faults`](Self::add_faults) says so.
    pub fn prepare(&mut self, maps: &Maps, writes: &Writes) -> Result<Written<Change>> {
        let now = Instant::now();
        let mut decision = self.choice.decide(now);
        if decision.nat == Nat::Bpf {
            // This comes first, or egress would refuse the node's connections that the tables have stopped serving.
            self.publish(maps, &decision)?;
            self.draining_since.get_or_insert(now);
            if !self.has_tables {
                self.failure = None;
                return Ok(Written::Done(Change::None));
            }
        } else {
            self.draining_since = None;
        }

        let mut change = Change::None;
        if self.failure.as_ref().is_none_or(|(_, when)| now >= *when + RETRY_PERIOD) {
            match self.write_tables(maps, writes, decision.nat) {
                Ok(Written::NeedsRoom(entries)) => return Ok(Written::NeedsRoom(entries)),
                Ok(Written::Done(done)) => (change, self.failure, self.has_tables) = (done, None, true),
                Err(error) => self.failure = Some((format!("{error:#}"), now)),
            }
        }
        if let Some((error, _)) = &self.failure {
            decision = Decision { nat: Nat::Bpf, cause: format!("netfilter NAT has failed: {error}") };
        }
        self.publish(maps, &decision)?;
        if self.failure.is_some() && self.has_tables {
            // What they say of the node's own connections would go stale.
            self.remove_tables(maps);
        }
        Ok(Written::Done(change))
    }

    fn write_tables(&mut self, maps: &Maps, writes: &Writes, nat: Nat) -> Result<Written<Change>> {
        let (upcoming, shape) = (Upcoming::new(maps, writes), self.shape(maps, nat)?);
        if !writes.backends.delete.is_empty() {
            self.garbage_since.get_or_insert_with(Instant::now);
        }
        if let Some(mut tables) = self.tables.take().filter(|tables| tables.shape == shape)
            && tables.can_follow(&upcoming)?
        {
            match self.update(&mut tables, &upcoming, writes) {
                Ok(written) => {
                    self.tables = Some(tables);
                    return Ok(written);
                }
                Err(error) => warn!("rebuilding the nftables tables: {error:#}"),
            }
        }
        Ok(match Tables::build(shape, &upcoming)? {
            Written::Done(tables) => {
                self.tables = Some(tables);
                self.garbage_since.get_or_insert_with(Instant::now);
                Written::Done(Change::Built)
            }
            Written::NeedsRoom(entries) => Written::NeedsRoom(entries),
        })
    }

    fn update(
        &mut self,
        tables: &mut Tables,
        upcoming: &Upcoming<'_>,
        writes: &Writes,
    ) -> Result<Written<Change>> {
        if self.garbage_since.is_some_and(|since| since.elapsed() >= GARBAGE_PERIOD) {
            tables.keep_only(upcoming.maps, &upcoming.backends(Extent::Everything)?)?;
            // The sets that these writes free have still been counted.
            self.garbage_since = (!writes.backends.delete.is_empty()).then(Instant::now);
        }
        Ok(match tables.update(upcoming)? {
            Written::Done(()) => Written::Done(Change::Updated),
            Written::NeedsRoom(entries) => Written::NeedsRoom(entries),
        })
    }

    fn shape(&self, maps: &Maps, nat: Nat) -> Result<Shape> {
        let settings = maps.settings.get()?;
        let layout = |index: usize| Layout {
            family: Family::ALL[index],
            masquerade_mark: settings.masquerade_mark,
            pods: range(&settings.pods[index]),
            is_draining: nat == Nat::Bpf,
        };
        Ok(Shape {
            layouts: std::array::from_fn(layout),
            masquerade_all: self.masquerade_all,
            detects_by_device: settings.flags.has(SettingsFlags::DETECT_BY_DEVICE),
            seed: self.seed,
        })
    }

    fn publish(&mut self, maps: &Maps, decision: &Decision) -> Result<()> {
        if self.published.as_ref() != Some(decision) {
            let cause = printable(&decision.cause);
            let status = NatStatus::new(decision.nat, self.choice.configured, &cause);
            maps.nat.iter().try_for_each(|map| map.set(&status)).context("cannot set the NAT mode")?;
            info!("new connections use {} NAT: {cause}", decision.nat);
            self.published = Some(decision.clone());
        }
        Ok(())
    }

    /// Returns whether the tables have been tampered with, so that the next [`prepare`](Self::prepare) builds them.
    pub fn check_tables(&mut self) -> bool {
        let is_damaged = self.tables.as_mut().is_some_and(|tables| !tables.are_intact().unwrap_or(false));
        if is_damaged {
            warn!("another program has changed or flushed the nftables table viplane: restoring it");
            self.tables = None;
        }
        is_damaged
    }

    /// Removes draining tables, if conntrack had no connection of theirs at `unused_at`.
    pub fn finish_draining(&mut self, maps: &Maps, unused_at: Option<Instant>) {
        if self.has_tables
            && self.draining_since.zip(unused_at).is_some_and(|(since, unused_at)| since < unused_at)
        {
            self.remove_tables(maps);
        }
    }

    fn remove_tables(&mut self, maps: &Maps) {
        self.tables = None;
        match tables::forget_numbers(maps).and_then(|()| tables::delete()) {
            Ok(()) => {
                info!("removed the nftables tables");
                self.has_tables = false;
            }
            Err(error) => warn!("{error:#}"),
        }
    }

    /// Adds a failure of netfilter NAT. With `auto`, it does not take the node out of load balancers.
    pub fn add_faults(&self, faults: &mut Faults) {
        if let Some((error, _)) = &self.failure {
            let list = if self.choice.configured == NatChoice::Netfilter {
                &mut faults.critical
            } else {
                &mut faults.minor
            };
            list.push(format!("using BPF NAT as a fallback, because netfilter NAT has failed: {error}"));
        }
    }
}

fn range(net: &Net) -> Option<IpNet> {
    let address = IpAddr::from(net.address);
    let host_bits = net.mask.words().iter().map(|word| word.count_zeros()).sum::<u32>() as u8;
    let prefix_len = if address.is_ipv4() { 32_u8 } else { 128 }.checked_sub(host_bits)?;
    IpNet::new(address, prefix_len).ok().filter(|_| !net.is_empty()).map(|range| range.trunc())
}
