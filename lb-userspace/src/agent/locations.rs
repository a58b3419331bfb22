//! Keeps the `locations` map: which endpoints run on this node and, for DSR, on which node the others do.

use std::collections::{HashMap, HashSet};
use std::io;

use lb_common::{FrontendKey, Location, Port};

use crate::datapath::Map;
use crate::model::{Listing, Place, Placement, ServiceName};

/// So much of the map is kept for this node's own endpoints, whose NetworkPolicies depend on it.
const LOCAL_SHARE: usize = 4;

pub(super) struct Locations {
    map: Map<FrontendKey, Location>,
    /// What the map holds.
    stored: HashMap<FrontendKey, Location>,
    services: HashMap<ServiceName, Vec<(FrontendKey, Listing)>>,
    /// What all Services say of each endpoint, the latest last.
    wanted: HashMap<FrontendKey, Vec<Listing>>,
    /// The endpoints that the map may have wrong.
    unwritten: HashSet<FrontendKey>,
    /// The endpoints for which it has no room.
    left_out: HashSet<FrontendKey>,
}

impl Locations {
    /// Takes over the map. What the first update does not ask for is then deleted.
    pub fn new(map: Map<FrontendKey, Location>) -> io::Result<Self> {
        let stored: HashMap<_, _> = map.dump()?;
        let unwritten = stored.keys().copied().collect();
        let (services, wanted, left_out) = Default::default();
        Ok(Self { map, stored, services, wanted, unwritten, left_out })
    }

    /// Takes in a Service that has changed.
    pub fn update(&mut self, name: ServiceName, placement: &Placement) {
        for (key, listing) in self.services.remove(&name).into_iter().flatten() {
            let listings = self.wanted.get_mut(&key).expect("each of a Service's endpoints is listed");
            listings.remove(listings.iter().position(|it| *it == listing).expect("so is what it said"));
            if listings.is_empty() {
                self.wanted.remove(&key);
            }
            self.unwritten.insert(key);
        }
        for &(address, protocol, listing) in &placement.endpoints {
            let key = FrontendKey::new(address.ip().into(), Port::new(address.port()), protocol as u8);
            self.wanted.entry(key).or_default().push(listing);
            self.services.entry(name.clone()).or_default().push((key, listing));
            self.unwritten.insert(key);
        }
    }

    /// Brings the map up to date. After an error, the next call goes on from there.
    pub fn write(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        self.unwritten.extend(self.left_out.drain());
        let mut keys: Vec<_> = self.unwritten.iter().copied().collect();
        // Deletions make room for the rest.
        keys.sort_unstable_by_key(|key| self.wanted.contains_key(key));
        for key in keys {
            self.write_one(key)?;
            self.unwritten.remove(&key);
        }
        self.unwritten.shrink_to_fit();
        Ok(())
    }

    fn write_one(&mut self, key: FrontendKey) -> io::Result<()> {
        let capacity = self.map.capacity() as usize;
        let best = self.wanted.get(&key).into_iter().flatten().max_by_key(|it| !it.is_terminating);
        let (location, room) = match best.map(|listing| listing.place) {
            None => {
                self.map.delete(&key)?;
                self.stored.remove(&key);
                return Ok(());
            }
            Some(Place::Unread) => return Ok(()),
            Some(Place::Here) => (Location::default(), capacity),
            Some(Place::Node(node)) => (Location { node: node.into() }, capacity - capacity / LOCAL_SHARE),
        };
        match self.stored.get(&key) {
            Some(stored) if *stored == location => {}
            None if self.stored.len() >= room => self.left_out.extend([key]),
            _ => {
                self.map.put(&key, &location)?;
                self.stored.insert(key, location);
            }
        }
        Ok(())
    }

    /// What to say while the map is too small.
    pub fn warning(&self) -> Option<String> {
        (!self.left_out.is_empty()).then(|| {
            format!(
                "the BPF map `locations` is full with {} endpoints, so the \
                 remaining endpoints use NAT instead of DSR",
                self.stored.len()
            )
        })
    }
}
