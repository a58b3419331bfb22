//! Creating the pinned maps, and replacing those that are too small.
//!
//! A map is complete before it gets its name, so the agent may be killed at any point.

use std::{collections::HashMap, fs, io};

use anyhow::{Context, Result, ensure};
use aya_obj::{
    Object,
    generated::{BPF_F_NO_PREALLOC, bpf_map_type},
};
use lb_common::{
    Affinity, AffinityKey, ConntrackLease, EmptyPort, EmptyPortKey, Flow, LAYOUT_VERSION, ManifestStatus,
    Names, PodKey, PodNames, ServiceId, SettingsFlags, Status, Suspect, Usage, UsageKey, maps,
};
use tracing::info;

use super::{Cell, Map, Maps, OBJECT, Pins, RawMap, Shape, Sizes, maps::pinned_layout};

/// The shape of a map that no program uses, and that the object therefore lacks.
pub(super) fn own_shape(name: &str) -> Option<Shape> {
    use bpf_map_type::{BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_LRU_HASH};
    fn shape<K, V>(kind: bpf_map_type, capacity: u32) -> Option<Shape> {
        let flags = if kind == BPF_MAP_TYPE_HASH { BPF_F_NO_PREALLOC } else { 0 };
        let (key_size, value_size) = (size_of::<K>() as u32, size_of::<V>() as u32);
        Some(Shape { kind: kind as u32, key_size, value_size, capacity, flags })
    }
    match name {
        maps::STATUS => shape::<u32, Status>(BPF_MAP_TYPE_ARRAY, 1),
        maps::MANIFESTS => shape::<u32, ManifestStatus>(BPF_MAP_TYPE_ARRAY, 1),
        maps::NAMES => shape::<ServiceId, Names>(BPF_MAP_TYPE_HASH, 1024),
        maps::PODS => shape::<PodKey, PodNames>(BPF_MAP_TYPE_HASH, 65_536),
        maps::EMPTY_PORTS => shape::<EmptyPortKey, EmptyPort>(BPF_MAP_TYPE_HASH, 16_384),
        maps::BLOCKED => shape::<Suspect, u64>(BPF_MAP_TYPE_LRU_HASH, 2048),
        _ => None,
    }
}

fn declared_shape(object: &Object, name: &str) -> Option<Shape> {
    object.maps.get(name).map(|map| Shape {
        kind: map.map_type(),
        key_size: map.key_size(),
        value_size: map.value_size(),
        capacity: map.max_entries(),
        flags: map.map_flags(),
    })
}

/// Makes sure that every map is pinned, with at least the capacity in `sizes`.
pub(super) fn all(pins: &Pins, sizes: &Sizes) -> Result<Outgrown> {
    let layout = pinned_layout(pins)?.unwrap_or(LAYOUT_VERSION);
    let is_replacing_flows =
        Maps::last_settings(pins)?.is_some_and(|settings| settings.flags.has(SettingsFlags::NEW_FLOW_TABLE));
    fs::create_dir_all(pins.maps()).with_context(|| format!("cannot create {}", pins.maps().display()))?;
    let object = Object::parse(OBJECT)?;
    let mut outgrown = Outgrown::default();
    for &name in Maps::NAMES.iter().chain(Maps::OPTIONAL_NAMES).filter(|&&name| name != maps::NEXT_FLOWS) {
        let declared = own_shape(name).or_else(|| declared_shape(&object, name));
        let declared = declared.with_context(|| format!("the BPF object has no map {name}"))?;
        let shape = Shape { capacity: sizes.of(name).unwrap_or(declared.capacity), ..declared };
        let provided = match RawMap::pinned(&pins.map(name))? {
            None => create(pins, name, shape, |map| initialise(name, map, layout)).map(drop),
            // One replacement must end before the next begins. And an agent of an earlier layout may yet come back.
            Some(_) if name == maps::FLOWS && (is_replacing_flows || layout < LAYOUT_VERSION) => Ok(()),
            Some(old) if name == maps::FLOWS => add_next_flow_table(pins, old.shape(), shape),
            Some(old) => resize(pins, name, old, shape, sizes.of(name).is_some(), &mut outgrown),
        };
        provided.with_context(|| format!("cannot set up the map {}", pins.map(name).display()))?;
    }
    Ok(outgrown)
}

/// Gives a new map its first value. `layout` is that of the maps that were found.
fn initialise(name: &str, map: &RawMap, layout: u32) -> io::Result<()> {
    match name {
        maps::STATUS => Cell::new(map.clone())?.set(&Status { layout, ..Status::default() }),
        maps::CONNTRACK => {
            Cell::new(map.clone())?.set(&ConntrackLease { until: 0, has_leaks: (layout == 1).into() })
        }
        _ => Ok(()),
    }
}

fn check_kind(found: Shape, shape: Shape) -> Result<()> {
    ensure!(
        Shape { capacity: shape.capacity, ..found } == shape,
        "the pinned map is {found:?}, but {shape:?} was expected: run `lb-agent \
         --cleanup`, which breaks open connections"
    );
    Ok(())
}

/// Gives the flow table a successor, if it is too small or has the entries of layout 1.
fn add_next_flow_table(pins: &Pins, found: Shape, shape: Shape) -> Result<()> {
    let is_short = found.value_size as usize == Flow::LAYOUT_1_SIZE;
    check_kind(if is_short { Shape { value_size: shape.value_size, ..found } } else { found }, shape)?;
    let is_due = is_short || found.capacity < shape.capacity;
    if is_due && RawMap::pinned(&pins.map(maps::NEXT_FLOWS))?.is_none() {
        let capacity = shape.capacity.max(found.capacity);
        info!("replacing the flow table with one of {capacity} entries");
        create(pins, maps::NEXT_FLOWS, Shape { capacity, ..shape }, |_| Ok(()))?;
    }
    Ok(())
}

/// Replaces a map that is too small. One that is not `sized` by the agent has the size that the programs know.
fn resize(
    pins: &Pins,
    name: &str,
    old: RawMap,
    shape: Shape,
    sized: bool,
    outgrown: &mut Outgrown,
) -> Result<()> {
    let found = old.shape();
    check_kind(found, shape)?;
    if !sized && found != shape {
        // Such a map holds only hints.
        create(pins, name, shape, |_| Ok(()))?;
    } else if found.capacity < shape.capacity {
        info!("enlarging the map {name} from {} entries to {}", found.capacity, shape.capacity);
        let new = create(pins, name, shape, |new| copy(&old, new))?;
        outgrown.note(name, old, new)?;
    }
    Ok(())
}

fn copy(from: &RawMap, to: &RawMap) -> io::Result<()> {
    let mut outcome = Ok(());
    from.scan_bytes(|keys, values| {
        if outcome.is_ok() {
            outcome = to.put(keys, values);
        }
    })?;
    outcome
}

fn create(
    pins: &Pins,
    name: &str,
    shape: Shape,
    fill: impl FnOnce(&RawMap) -> io::Result<()>,
) -> Result<RawMap> {
    // The kernel's name for a map lasts, and the next flow table is to be the flow table.
    let map = RawMap::create(if name == maps::NEXT_FLOWS { maps::FLOWS } else { name }, shape);
    let map = map.with_context(|| format!("the kernel rejected it ({})", super::NEEDS))?;
    fill(&map)?;
    pins.replace(&pins.map(name), &map)?;
    Ok(map)
}

/// Maps that have been copied, and to which earlier programs still write.
#[derive(Default)]
pub(super) struct Outgrown {
    /// With what was copied of it.
    usage: Option<(Map<UsageKey, Usage>, HashMap<UsageKey, Usage>)>,
    affinity: Option<Map<AffinityKey, Affinity>>,
}

impl Outgrown {
    fn note(&mut self, name: &str, old: RawMap, new: RawMap) -> io::Result<()> {
        match name {
            maps::USAGE => self.usage = Some((Map::new(old)?, Map::<UsageKey, Usage>::new(new)?.dump()?)),
            maps::AFFINITY => self.affinity = Some(Map::new(old)?),
            _ => {}
        }
        Ok(())
    }

    /// Adds to `maps` what has changed since the copy. The sweeper corrects a count that races with this.
    pub fn catch_up(self, maps: &Maps) -> io::Result<()> {
        if let Some((old, copied)) = self.usage {
            for (key, last) in old.dump::<Vec<_>>()? {
                let copied = copied.get(&key).copied().unwrap_or_default();
                if last != copied {
                    let now = maps.usage.get(&key)?.unwrap_or_default();
                    maps.usage.put(&key, &add_change(now, &copied, &last))?;
                }
            }
        }
        for (key, choice) in self.affinity.map_or(Ok(Vec::new()), |old| old.dump())? {
            if maps.affinity.get(&key)?.is_none_or(|known| known.until < choice.until) {
                maps.affinity.put(&key, &choice)?;
            }
        }
        Ok(())
    }
}

fn add_change(mut usage: Usage, from: &Usage, to: &Usage) -> Usage {
    usage.active = usage.active.wrapping_add(to.active.wrapping_sub(from.active));
    usage.inactive = usage.inactive.wrapping_add(to.inactive.wrapping_sub(from.inactive));
    usage.connections += to.connections.saturating_sub(from.connections);
    usage.failures += to.failures.saturating_sub(from.failures);
    for (sum, from, to) in
        [(&mut usage.inbound, from.inbound, to.inbound), (&mut usage.outbound, from.outbound, to.outbound)]
    {
        sum.packets += to.packets.saturating_sub(from.packets);
        sum.bytes += to.bytes.saturating_sub(from.bytes);
    }
    usage
}
