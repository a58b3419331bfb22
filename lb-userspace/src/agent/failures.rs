//! Adds up the `failures` map by Service, and removes from it the ports that have gone.
//!
//! A Service's counts must not fall when it loses a port. So that port's counts move to a record for the whole
//! Service, which lasts until the Service's last port has gone.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Context, Result};
use lb_common::{FailureCounts, Names, ServiceId};

use super::faults::RepeatedError;
use crate::{
    datapath::{Map, Maps},
    model::ServiceName,
    plan::service_hash,
};

/// The main thread has one, and the metrics a clone.
#[derive(Clone)]
pub(super) struct Failures {
    ledger: Arc<Mutex<Ledger>>,
    /// Whether a port may have gone since the records were last tidied.
    pub is_untidy: bool,
}

struct Ledger {
    map: Map<ServiceId, FailureCounts>,
    /// The Service of each record that has been seen. The `names` map forgets a port soon after it goes.
    owners: HashMap<ServiceId, ServiceName>,
    error: RepeatedError,
}

impl Failures {
    /// Takes over the map. Call it before the first update, while `names` still has the last agent's ports.
    pub fn new(maps: &Maps) -> Result<Self> {
        let map = maps.failures.clone().context("the BPF map `failures` is missing")?;
        let mut ledger = Ledger { map, owners: HashMap::new(), error: RepeatedError::default() };
        ledger.read(maps)?;
        Ok(Self { ledger: Arc::new(Mutex::new(ledger)), is_untidy: true })
    }

    /// The counts of each Service that has any.
    pub fn by_service(&self, maps: &Maps) -> io::Result<HashMap<ServiceName, FailureCounts>> {
        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        let mut totals = HashMap::new();
        for (id, counts) in ledger.read(maps)? {
            if let Some(service) = ledger.owners.get(&id) {
                add(totals.entry(service.clone()).or_default(), &counts);
            }
        }
        Ok(totals)
    }

    /// Removes the records of ports and Services that have gone. The `names` map must not be changing.
    ///
    /// While a scrape is reading the records, that is left to the next call.
    pub fn tidy(&mut self, maps: &Maps) {
        if self.is_untidy
            && let Ok(mut ledger) = self.ledger.try_lock()
        {
            let outcome = ledger.tidy(maps).context("cannot remove the failure counts of deleted Services");
            self.is_untidy = outcome.is_err();
            ledger.error.log(outcome);
        }
    }
}

impl Ledger {
    /// Returns the records, and learns whose the new ones are.
    fn read(&mut self, maps: &Maps) -> io::Result<HashMap<ServiceId, FailureCounts>> {
        let records: HashMap<_, _> = self.map.dump()?;
        if records.keys().any(|id| !self.owners.contains_key(id)) {
            maps.names.scan(|&port, names| {
                for id in [port, whole_service(names)].into_iter().filter(|id| records.contains_key(id)) {
                    self.owners.entry(id).or_insert_with(|| service_name(names));
                }
            })?;
        }
        Ok(records)
    }

    fn tidy(&mut self, maps: &Maps) -> io::Result<()> {
        let mut stale = HashMap::new();
        for (id, counts) in self.map.dump::<Vec<_>>()? {
            match maps.names.get(&id)? {
                Some(names) => self.owners.extend([(id, service_name(&names))]),
                None => stale.extend([(id, counts)]),
            }
        }
        if stale.is_empty() {
            return Ok(());
        }
        let mut services = HashSet::new();
        maps.names.scan(|_, names| services.extend([whole_service(names)]))?;
        stale.retain(|id, _| !services.contains(id));
        for (id, counts) in stale {
            // The deletion goes first, to make room.
            self.map.delete(&id)?;
            let Some(owner) = self.owners.remove(&id) else { continue };
            let whole = ServiceId(service_hash(&owner.namespace, &owner.name));
            if services.contains(&whole) {
                let mut sum = self.map.get(&whole)?.unwrap_or_default();
                add(&mut sum, &counts);
                self.map.put(&whole, &sum)?;
                self.owners.insert(whole, owner);
            }
        }
        Ok(())
    }
}

/// The key of the record for the ports that a Service has lost.
fn whole_service(names: &Names) -> ServiceId {
    let [namespace, name, _] = names.parts();
    ServiceId(service_hash(namespace, name))
}

pub(super) fn service_name(names: &Names) -> ServiceName {
    let [namespace, name, _] = names.parts();
    ServiceName { namespace: namespace.into(), name: name.into() }
}

fn add(sum: &mut FailureCounts, part: &FailureCounts) {
    sum.counts.iter_mut().zip(part.counts).for_each(|(sum, part)| *sum += part);
    sum.latest = sum.latest.max(part.latest);
}
