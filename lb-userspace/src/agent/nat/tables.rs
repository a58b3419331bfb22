//! Keeps the agent's nftables tables, and the map of backends' numbers, in step with the maps of Services.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use lb_common::{AddressFlags, BackendNumber, Endpoint, Frontend, FrontendKind};

use super::{
    layout::{self, Layout},
    node_traffic::{self, Policy},
    numbers::Numbers,
    table::Table,
    upcoming::{Extent, Upcoming},
};
use crate::{
    datapath::{Map, Maps},
    model::Family,
    nftables::{Batch, Nftables},
};

/// All that the tables depend on, besides the Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub layouts: [Layout; 2],
    pub masquerade_all: bool,
    /// Whether pods are known by their devices, in both families.
    pub detects_by_device: bool,
    /// The node's own random number.
    pub seed: u64,
}

/// Whether the tables could be written.
pub enum Written<T> {
    Done(T),
    /// Nothing has changed, because the map of numbers must first hold this many.
    NeedsRoom(u32),
}

/// After an error it no longer describes the kernel's state, and must be built again.
pub struct Tables {
    pub shape: Shape,
    nftables: Nftables,
    numbers: Numbers,
    /// A family gets its table with its first backend, since a NAT chain turns conntrack on for that family.
    tables: Vec<Table>,
    /// The generation of nftables at which the tables were last found intact.
    checked_generation: Option<u32>,
}

fn numbers_map(maps: &Maps) -> Result<&Map<Endpoint, BackendNumber>> {
    maps.numbers.as_ref().context("the BPF map `numbers` is missing")
}

fn family_of(endpoint: &Endpoint) -> Family {
    Family::of(endpoint.addr.into())
}

/// Whether an earlier agent has left a table. A kernel without nftables has none.
pub fn any_exists() -> bool {
    let exists = |family| {
        Nftables::connect().is_ok_and(|mut it| matches!(it.table_flags(layout::table(family)), Ok(Some(_))))
    };
    Family::ALL.into_iter().any(exists)
}

/// Deletes the tables. The connections that netfilter has translated go on only if another table has a NAT chain.
pub fn delete() -> Result<()> {
    if !any_exists() {
        return Ok(());
    }
    let mut batch = Batch::default();
    Family::ALL.into_iter().for_each(|family| batch.delete_table(layout::table(family)));
    Nftables::connect()?.commit(batch).context("cannot delete the nftables tables")
}

/// Empties the map of numbers.
pub fn forget_numbers(maps: &Maps) -> Result<()> {
    let map = numbers_map(maps)?;
    Ok(map.dump::<Vec<_>>()?.iter().try_for_each(|(backend, _)| map.delete(backend).map(drop))?)
}

impl Tables {
    /// Replaces whatever tables the kernel has, in one transaction. Backends keep the numbers that they have.
    pub fn build(shape: Shape, upcoming: &Upcoming<'_>) -> Result<Written<Self>> {
        let numbers = Numbers::from(numbers_map(upcoming.maps)?.dump::<HashMap<_, _>>()?);
        let mut tables = Self {
            shape,
            nftables: Nftables::connect()?,
            numbers,
            tables: Vec::new(),
            checked_generation: None,
        };
        Ok(match tables.write(upcoming, Extent::Everything)? {
            Written::Done(()) => Written::Done(tables),
            Written::NeedsRoom(entries) => Written::NeedsRoom(entries),
        })
    }

    /// Whether [`update`](Self::update) can follow these changes. A family's first backend calls for a new build.
    pub fn can_follow(&self, upcoming: &Upcoming<'_>) -> Result<bool> {
        let has_table = |backend| self.tables.iter().any(|table| table.layout.family == family_of(backend));
        Ok(upcoming.backends(Extent::Changes)?.iter().all(has_table))
    }

    pub fn update(&mut self, upcoming: &Upcoming<'_>) -> Result<Written<()>> {
        self.write(upcoming, Extent::Changes)
    }

    fn write(&mut self, upcoming: &Upcoming<'_>, extent: Extent) -> Result<Written<()>> {
        let map = numbers_map(upcoming.maps)?;
        let mut backends = upcoming.backends(extent)?;
        backends.retain(|backend| !self.numbers.contains(backend));
        let needed = (self.numbers.len() + backends.len()) as u32;
        if needed > map.capacity() {
            return Ok(Written::NeedsRoom(needed));
        }
        let number = |backend| Some((backend, self.numbers.add(backend)?));
        let new: Option<Vec<_>> = backends.into_iter().map(number).collect();
        let new = new.with_context(|| format!("there are more than {} backends", BackendNumber::COUNT))?;

        let mut batch = Batch::default();
        for layout in self.shape.layouts {
            let is_of_family = |(backend, _): &(Endpoint, BackendNumber)| family_of(backend) == layout.family;
            let added: Vec<_> = match extent {
                Extent::Changes => new.iter().copied().filter(is_of_family).collect(),
                Extent::Everything => self.numbers.iter().filter(is_of_family).collect(),
            };
            // A table that is there stays, for the sake of the connections that it has translated.
            if extent == Extent::Everything
                && (!added.is_empty() || self.nftables.table_flags(layout::table(layout.family))?.is_some())
            {
                self.tables.push(Table::new(layout));
            }
            let Some(table) = self.tables.iter_mut().find(|table| table.layout == layout) else { continue };
            added.into_iter().for_each(|(backend, number)| table.add_backend(backend, number));
            if !layout.is_draining {
                plan_node_traffic(table, &self.shape, &mut self.nftables, upcoming, extent)?;
            }
            table.write_changes(&mut batch);
        }
        self.nftables.commit(batch).context("nftables rejected the agent's table")?;
        map.put_all(new).context("cannot write the BPF map `numbers`")?;
        Ok(Written::Done(()))
    }

    /// Frees the numbers of all backends but these.
    pub fn keep_only(&mut self, maps: &Maps, backends: &HashSet<Endpoint>) -> Result<()> {
        for (backend, number) in self.numbers.keep_only(backends) {
            numbers_map(maps)?.delete(&backend)?;
            let table = self.tables.iter_mut().find(|table| table.layout.family == family_of(&backend));
            table.into_iter().for_each(|table| table.remove_backend(backend, number));
        }
        let mut batch = Batch::default();
        self.tables.iter_mut().for_each(|table| table.write_changes(&mut batch));
        self.nftables.commit(batch).context("cannot remove backends from nftables")
    }

    /// Whether nobody has flushed or deleted a table, as a firewall does when it reloads.
    pub fn are_intact(&mut self) -> Result<bool> {
        let generation = Some(self.nftables.generation()?);
        if generation != self.checked_generation {
            for table in &self.tables {
                let any_backend =
                    self.numbers.iter().find(|(backend, _)| family_of(backend) == table.layout.family);
                if !table.is_intact(&mut self.nftables, any_backend)? {
                    return Ok(false);
                }
            }
            self.checked_generation = generation;
        }
        Ok(true)
    }
}

/// Gives `table` what the node's own connections need.
fn plan_node_traffic(
    table: &mut Table,
    shape: &Shape,
    nftables: &mut Nftables,
    upcoming: &Upcoming<'_>,
    extent: Extent,
) -> Result<()> {
    let family = table.layout.family;
    for (address, flags) in upcoming.addresses(extent)? {
        let address = IpAddr::from(address);
        if Family::of(address) == family {
            table.set_node_ports(address, flags.has(AddressFlags::NODE_PORTS) && !address.is_loopback());
        }
    }
    let knows_pods = shape.detects_by_device || table.layout.pods.is_some();
    let policy = Policy { masquerade_all: shape.masquerade_all, knows_pods, seed: shape.seed };
    for (key, frontend) in upcoming.frontends(extent)? {
        if Family::of(key.addr.into()) != family {
            continue;
        }
        let mut target = None;
        if let Some(frontend) = frontend {
            let backends = upcoming.members(&node_traffic::set_for_node(&frontend))?;
            let kept = kept_backend(nftables, family, &frontend)?;
            target = policy.target(&frontend, &backends, kept, upcoming.source_ranges(&frontend)?);
        }
        table.set_target(key, target);
    }
    Ok(())
}

/// The backend that the node keeps to. It is read from the kernel, and so outlasts a restart of the agent.
fn kept_backend(nftables: &mut Nftables, family: Family, frontend: &Frontend) -> Result<Option<Endpoint>> {
    let is_node_port = frontend.kind() == FrontendKind::NodePort;
    if !node_traffic::keeps_one_backend(frontend) {
        return Ok(None);
    }
    let mut slot = |index| {
        let key = layout::slot_key(&frontend.key, is_node_port, index);
        nftables.element(layout::table(family), layout::slots_map(is_node_port), &key)
    };
    // With a second slot, the frontend has had no such backend. Every node would otherwise keep the first.
    if slot(1)?.is_some() {
        return Ok(None);
    }
    Ok(slot(0)?.and_then(|value| layout::parse_backend(&value)))
}
