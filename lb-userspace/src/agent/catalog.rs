//! Keeps the `pods` and `empty_ports` maps, from which `lbctl` names backends and says why a port has none.
//!
//! No packet depends on them, so they are written after the maps of Services.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    io, mem,
};

use anyhow::{Context, Result};
use bytemuck::Pod;
use lb_common::{EmptyPort, EmptyPortKey, PodKey, PodNames};

use super::faults::RepeatedError;
use crate::{
    datapath::{Map, Maps},
    model::{Description, Descriptions, ServiceName},
    plan::{service_hash, service_id},
};

pub(super) struct Catalog {
    pods: ByService<PodKey, PodNames>,
    empty_ports: ByService<EmptyPortKey, EmptyPort>,
    /// The updates that the maps do not have yet, the oldest first.
    unwritten: VecDeque<Descriptions>,
    /// Whether the Services that were not in the first update have been deleted.
    is_pruned: bool,
    error: RepeatedError,
}

impl Catalog {
    /// Takes over the maps.
    pub fn new(maps: &Maps) -> Result<Self> {
        let pods = maps.pods.clone().context("the BPF map `pods` is missing")?;
        let empty_ports = maps.empty_ports.clone().context("the BPF map `empty_ports` is missing")?;
        Ok(Self {
            pods: ByService::new(pods, |key| key.service)?,
            empty_ports: ByService::new(empty_ports, |key| key.service)?,
            unwritten: VecDeque::new(),
            is_pruned: false,
            error: RepeatedError::default(),
        })
    }

    /// Takes in the Services that have changed. The first call must hold every Service.
    pub fn update(&mut self, descriptions: Descriptions) {
        self.unwritten.push_back(descriptions);
    }

    /// Brings the maps up to date. An error is logged, and leaves that Service as it is until its next change.
    pub fn write(&mut self) {
        if !self.unwritten.is_empty() {
            let outcome = self.write_updates().context("cannot write the names of Pods for lbctl");
            self.error.log(outcome);
        }
    }

    fn write_updates(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        while let Some(update) = self.unwritten.pop_front() {
            if !mem::replace(&mut self.is_pruned, true) {
                outcome = self.prune(&update);
            }
            for description in update.iter() {
                outcome = outcome.and(self.write_service(description));
            }
        }
        outcome
    }

    fn prune(&mut self, all: &Descriptions) -> io::Result<()> {
        let services: HashSet<_> = all.iter().map(|it| service_hash(it.namespace, it.name)).collect();
        self.pods.retain(|service| services.contains(service))?;
        self.empty_ports.retain(|service| services.contains(service))
    }

    fn write_service(&mut self, description: Description<'_>) -> io::Result<()> {
        let Description { namespace, name, empty_ports, .. } = description;
        let service = service_hash(namespace, name);
        let pods = description.endpoints().map(|(ip, pod, node)| {
            (PodKey { service, addr: ip.into() }, PodNames::new([namespace, pod, node.map_or("", |it| it)]))
        });
        self.pods.replace(service, pods)?;
        let empty_ports = empty_ports.iter().map(|it| {
            let name = ServiceName { namespace: namespace.into(), name: name.into() };
            let key = EmptyPortKey { service, port: service_id(&name, &it.name, it.protocol, it.family) };
            (key, EmptyPort { cause: it.cause as u32, endpoints: it.endpoints as u32 })
        });
        self.empty_ports.replace(service, empty_ports)
    }
}

/// A map in which each entry belongs to one Service.
struct ByService<K, V> {
    map: Map<K, V>,
    /// Each Service's keys, with a digest of their values.
    stored: HashMap<u64, Box<[(K, u64)]>>,
}

impl<K: Pod + Eq + Hash, V: Pod> ByService<K, V> {
    fn new(map: Map<K, V>, service_of: fn(&K) -> u64) -> io::Result<Self> {
        let mut entries = Vec::new();
        map.scan(|&key, value| entries.push((key, digest(value))))?;
        entries.sort_unstable_by_key(|(key, _)| service_of(key));
        let groups = entries.chunk_by(|a, b| service_of(&a.0) == service_of(&b.0));
        Ok(Self { map, stored: groups.map(|group| (service_of(&group[0].0), group.into())).collect() })
    }

    fn retain(&mut self, keep: impl Fn(&u64) -> bool) -> io::Result<()> {
        let others: Vec<_> = self.stored.keys().copied().filter(|service| !keep(service)).collect();
        others.into_iter().try_for_each(|service| self.replace(service, [].into_iter()))
    }

    /// Makes these the Service's only entries. Those that do not fit are left out until its next change.
    fn replace(&mut self, service: u64, entries: impl Iterator<Item = (K, V)> + Clone) -> io::Result<()> {
        let mut stored: HashMap<_, _> = self.stored.remove(&service).into_iter().flatten().collect();
        let outcome = self.write_changes(&mut stored, entries);
        if !stored.is_empty() {
            self.stored.insert(service, stored.into_iter().collect());
        }
        outcome
    }

    fn write_changes(
        &self,
        stored: &mut HashMap<K, u64>,
        entries: impl Iterator<Item = (K, V)> + Clone,
    ) -> io::Result<()> {
        if !stored.is_empty() {
            let wanted: HashSet<_> = entries.clone().map(|(key, _)| key).collect();
            for key in Vec::from_iter(stored.keys().copied().filter(|key| !wanted.contains(key))) {
                self.map.delete(&key)?;
                stored.remove(&key);
            }
        }
        let mut is_full = false;
        for (key, value) in entries {
            let (old, new) = (stored.get(&key).copied(), digest(&value));
            if old == Some(new) || is_full && old.is_none() {
                continue;
            }
            match self.map.put(&key, &value) {
                Err(error) if error.raw_os_error() == Some(libc::E2BIG) => is_full = true,
                outcome => outcome.map(|()| stored.extend([(key, new)]))?,
            }
        }
        Ok(())
    }
}

fn digest(value: &impl Pod) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytemuck::bytes_of(value));
    hasher.finish()
}
