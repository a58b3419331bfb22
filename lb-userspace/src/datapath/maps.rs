//! All the pinned maps together.

use std::io;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lb_common::{
    Addr, AddressFlags, Affinity, AffinityKey, BackendChunk, BackendNumber, BackendStatus, ChunkKey,
    ConntrackLease, Counters, Device, EmptyPort, EmptyPortKey, Endpoint, ExpiredFlow, FailureCounts, Flow,
    FlowKey, Frontend, FrontendKey, LAYOUT_VERSION, LastRefusal, Location, ManifestStatus, Names, NatStatus,
    PodKey, PodNames, RangeKey, Refusals, ServiceId, Set, Settings, Status, Suspect, TableChunk, Usage,
    UsageKey, control::Target, maps,
};

use super::{Cell, Fill, Map, Pins, RawMap};

/// Declares [`Maps`]. Each map has a field, its name in [`lb_common::maps`], and the function that gives it its type.
macro_rules! pinned_maps {
    (
        always { $($field:ident: $type:ty = $name:ident by $typed:expr,)+ }
        optional { $($(#[$doc:meta])* $vis:vis $extra:ident: $extra_type:ty = $extra_name:ident by $extra_typed:expr,)+ }
    ) => {
        /// The pinned maps, as [`lb_common::maps`] describes them. The agent replaces a map to resize it, so
        /// whoever else runs for long opens them anew from time to time.
        #[derive(Clone, Debug)]
        #[expect(missing_docs, reason = "`lb_common::maps` describes each")]
        pub struct Maps {
            $(pub $field: $type,)+
            $($(#[$doc])* $vis $extra: Option<$extra_type>,)+
        }

        impl Maps {
            /// The maps that every layout has. The first holds the layout's version, and is pinned first.
            pub const NAMES: [&str; [$(maps::$name),+].len()] = [$(maps::$name),+];
            /// The other maps.
            pub(super) const OPTIONAL_NAMES: &[&str] = &[$(maps::$extra_name),+];

            /// Collects the maps that `find` gives for each name.
            pub(super) fn gather(find: impl Fn(&str) -> io::Result<Option<RawMap>>) -> Result<Self> {
                let finder = Finder(&find);
                Ok(Self {
                    $($field: finder.need(maps::$name, $typed)?,)+
                    $($extra: finder.find(maps::$extra_name, $extra_typed)?,)+
                })
            }

            /// The map with one of the names in [`lb_common::maps`].
            pub fn named(&self, name: &str) -> Option<&RawMap> {
                match name {
                    $(maps::$name => Some(self.$field.as_ref()),)+
                    $(maps::$extra_name => self.$extra.as_ref().map(AsRef::as_ref),)+
                    _ => None,
                }
            }
        }
    };
}

pinned_maps! {
    always {
        status: Cell<Status> = STATUS by Cell::new,
        settings: Cell<Settings> = SETTINGS by Cell::new,
        frontends: Map<FrontendKey, Frontend> = FRONTENDS by Map::new,
        backends: Map<ChunkKey, BackendChunk> = BACKENDS by Map::new,
        tables: Map<ChunkKey, TableChunk> = TABLES by Map::new,
        ranges: Map<RangeKey, u8> = RANGES by Map::new,
        addresses: Map<Addr, AddressFlags> = ADDRESSES by Map::new,
        names: Map<ServiceId, Names> = NAMES by Map::new,
        devices: Map<u32, Device> = DEVICES by Map::new,
        flows: Map<FlowKey, Flow> = FLOWS by flow_table,
        census: Cell<u64> = CENSUS by Cell::new,
        recent: RawMap = RECENT by Ok,
        direct: RawMap = DIRECT by Ok,
        usage: Map<UsageKey, Usage> = USAGE by Map::new,
        affinity: Map<AffinityKey, Affinity> = AFFINITY by Map::new,
        suspects: Map<Suspect, u64> = SUSPECTS by Map::new,
        counters: Cell<Counters> = COUNTERS by Cell::new,
        traces: RawMap = TRACES by Ok,
        tracing: Cell<u64> = TRACING by Cell::new,
    }
    optional {
        /// Present only while the flow table is being replaced.
        pub next_flows: Map<FlowKey, Flow> = NEXT_FLOWS by flow_table,
        /// This and those that follow are absent in layout 1.
        pub conntrack: Cell<ConntrackLease> = CONNTRACK by Cell::new,
        pub ended: RawMap = ENDED by Ok,
        pub cursors: Map<u32, u64> = CURSORS by Map::new,
        pub newest: Map<u32, FlowKey> = NEWEST by Map::new,
        pub victims: Map<u32, Target> = VICTIMS by Map::new,
        pub expired: Map<FlowKey, ExpiredFlow> = EXPIRED by Map::new,
        pub nat: Cell<NatStatus> = NAT by Cell::new,
        pub numbers: Map<Endpoint, BackendNumber> = NUMBERS by Map::new,
        /// This and those that follow are absent before layout 3.
        pub locations: Map<FrontendKey, Location> = LOCATIONS by Map::new,
        pub transit_census: Cell<u64> = TRANSIT_CENSUS by Cell::new,
        pub statuses: Map<UsageKey, BackendStatus> = STATUSES by Map::new,
        pub refusals: Map<UsageKey, Refusals> = REFUSALS by Map::new,
        pub manifests: Cell<ManifestStatus> = MANIFESTS by Cell::new,
        pub(crate) failures: Map<ServiceId, FailureCounts> = FAILURES by Map::new,
        pub(crate) last_refusals: Map<UsageKey, LastRefusal> = LAST_REFUSALS by Map::new,
        pub(crate) blocked: Map<Suspect, u64> = BLOCKED by Map::new,
        pub(crate) pods: Map<PodKey, PodNames> = PODS by Map::new,
        pub(crate) empty_ports: Map<EmptyPortKey, EmptyPort> = EMPTY_PORTS by Map::new,
    }
}

/// A flow table of this layout or of layout 1, without the placeholders that reserve its memory.
fn flow_table(raw: RawMap) -> io::Result<Map<FlowKey, Flow>> {
    Ok(Map::new_or_shorter(raw, Flow::LAYOUT_1_SIZE)?.hiding(FlowKey::is_placeholder))
}

impl Maps {
    /// Opens what an agent has pinned, unless its layout is newer than this build's.
    pub fn open(pins: &Pins) -> Result<Self> {
        if pinned_layout(pins)?.is_none() {
            bail!(
                "nothing is pinned at {}: lb-agent has not run on this node, or is in standby because the \
                 Node does not have the label of --activate-on-label",
                pins.root().display()
            );
        }
        Self::gather(|name| RawMap::pinned(&pins.map(name)))
    }

    /// The settings that an agent left at `pins`, if any did.
    pub fn last_settings(pins: &Pins) -> Result<Option<Settings>> {
        pinned_layout(pins)?;
        let settings = Finder(&|name| RawMap::pinned(&pins.map(name))).find(maps::SETTINGS, Cell::new)?;
        Ok(settings.map(|cell| cell.get()).transpose()?)
    }

    /// Which NAT is in force, and why. `None` in layout 1, which has only BPF NAT.
    pub(crate) fn nat_status(&self) -> io::Result<Option<NatStatus>> {
        self.nat.as_ref().map(Cell::get).transpose()
    }

    /// What the agent says of a backend, if anything.
    pub(crate) fn backend_status(&self, backend: &UsageKey) -> io::Result<Option<BackendStatus>> {
        self.statuses.as_ref().map_or(Ok(None), |statuses| statuses.get(backend))
    }

    /// Which manifests the agent has rejected, unless its layout does not say.
    pub(crate) fn manifest_status(&self) -> io::Result<Option<ManifestStatus>> {
        self.manifests.as_ref().map(Cell::get).transpose()
    }

    /// The frontend that a client reaches at this address and port.
    pub(crate) fn frontend_at(&self, dialled: Endpoint, protocol: u8) -> io::Result<Option<Frontend>> {
        let at = |addr| self.frontends.get(&FrontendKey::new(addr, dialled.port, protocol));
        match at(dialled.addr)? {
            None if self.addresses.get(&dialled.addr)?.is_some_and(|it| it.has(AddressFlags::NODE_PORTS)) => {
                at(dialled.addr.wildcard())
            }
            found => Ok(found),
        }
    }

    /// Whether a flow table still has the shorter entries of layout 1.
    pub(crate) fn has_short_flows(&self) -> bool {
        self.flows.raw().stride() < size_of::<Flow>()
    }

    /// How full the map with this name is, which means reading all of it.
    pub(crate) fn fill(&self, name: &str, map: &RawMap) -> io::Result<Fill> {
        if name != maps::FLOWS {
            return Fill::of(map);
        }
        let mut entries = 0;
        self.flows.scan(|_, _| entries += 1)?;
        Ok(Fill { entries: Some(entries), capacity: self.flows.capacity(), memory: Fill::memory(map)? })
    }

    /// Each map with its name.
    pub fn all(&self) -> Vec<(&'static str, &RawMap)> {
        let names = Self::NAMES.into_iter().chain(Self::OPTIONAL_NAMES.iter().copied());
        names.filter_map(|name| Some((name, self.named(name)?))).collect()
    }

    /// The counters, summed over all CPUs.
    pub fn totals(&self) -> io::Result<Counters> {
        let mut totals = Counters::default();
        for counters in self.counters.each_cpu()? {
            let sums: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut totals));
            sums.iter_mut()
                .zip(bytemuck::cast_slice::<_, u64>(&[counters]))
                .for_each(|(sum, part)| *sum += part);
        }
        Ok(totals)
    }

    /// The backends of `set`, in order. Some are missing if the set has just been freed.
    pub fn members(&self, set: &Set) -> io::Result<Vec<lb_common::Backend>> {
        let mut members = Vec::new();
        for index in 0..u64::from(set.len).div_ceil(BackendChunk::LEN as u64) {
            let chunk = self.backends.get(&ChunkKey { set: set.id, index })?.unwrap_or_default();
            members.extend(chunk.0.into_iter().filter(|backend| backend.weight != 0));
        }
        Ok(members)
    }
}

struct Finder<'a>(&'a dyn Fn(&str) -> io::Result<Option<RawMap>>);

impl Finder<'_> {
    fn find<T>(&self, name: &str, typed: fn(RawMap) -> io::Result<T>) -> Result<Option<T>> {
        let map = (self.0)(name).and_then(|raw| raw.map(typed).transpose());
        map.with_context(|| format!("cannot use the map {name}"))
    }

    fn need<T>(&self, name: &str, typed: fn(RawMap) -> io::Result<T>) -> Result<T> {
        self.find(name, typed)?.with_context(|| format!("the map {name} is missing: restart lb-agent"))
    }
}

/// The layout of the maps at `pins`, if an agent has pinned any. It is an error if this build cannot read them.
pub(super) fn pinned_layout(pins: &Pins) -> Result<Option<u32>> {
    let path = pins.map(maps::STATUS);
    let status = RawMap::pinned(&path).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => anyhow!("cannot open {}: run as root", path.display()),
        _ => anyhow!("cannot open {}: {error}", path.display()),
    })?;
    let Some(status) = status else { return Ok(None) };
    let mut value = vec![0; status.stride()];
    ensure!(status.shape().key_size == 4 && value.len() >= 4, "{} is not a viplane map", path.display());
    status.get(&[0; 4], &mut value)?;
    let layout: u32 = bytemuck::pod_read_unaligned(&value[..4]);
    ensure!(
        (1..=LAYOUT_VERSION).contains(&layout),
        "the maps at {} have layout {layout}, but this build supports only layouts up to \
         {LAYOUT_VERSION}: use the version that created them, or run `lb-agent --cleanup`, which breaks \
         open connections",
        pins.root().display()
    );
    Ok(Some(layout))
}
