//! Maps with typed keys and values.

use std::{
    fs, io,
    marker::PhantomData,
    os::fd::{AsFd, AsRawFd},
};

use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_LPM_TRIE, BPF_MAP_TYPE_LRU_HASH};
use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::RawMap;

/// How many entries one system call reads. The kernel needs room for a whole bucket.
const BATCH: usize = 256;

/// A map from `K` to `V`. A clone is the same map.
#[derive(Clone, Debug)]
pub struct Map<K, V> {
    raw: RawMap,
    /// Picks the keys that a scan leaves out.
    is_hidden: fn(&K) -> bool,
    types: PhantomData<fn(K) -> V>,
}

fn check<K, V>(raw: &RawMap, value_size: usize) -> io::Result<()> {
    let (found, expected) = ((raw.shape().key_size as usize, value_size), (size_of::<K>(), size_of::<V>()));
    if found == expected {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "its key and value sizes are {found:?} bytes, but {expected:?} were expected"
    )))
}

impl<K: Pod, V: Pod> Map<K, V> {
    /// Fails unless the sizes are those of `K` and `V`.
    pub fn new(raw: RawMap) -> io::Result<Self> {
        check::<K, V>(&raw, raw.stride())?;
        Ok(Self { raw, is_hidden: |_| false, types: PhantomData })
    }

    /// Like [`new`](Self::new), but the values may also be only the first `size` bytes of a `V`.
    ///
    /// The rest then reads as zeros, and is not written.
    pub(super) fn new_or_shorter(raw: RawMap, size: usize) -> io::Result<Self> {
        check::<K, V>(&raw, if raw.stride() == size { size_of::<V>() } else { raw.stride() })?;
        Ok(Self { raw, is_hidden: |_| false, types: PhantomData })
    }

    /// The same map, whose scans leave out some keys.
    pub(super) fn hiding(self, is_hidden: fn(&K) -> bool) -> Self {
        Self { is_hidden, ..self }
    }

    /// The map without its types.
    pub fn raw(&self) -> &RawMap {
        &self.raw
    }

    /// The most entries that it can hold.
    pub fn capacity(&self) -> u32 {
        self.raw.shape().capacity
    }

    /// The value of `key`.
    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::zeroed();
        let found = self.raw.get(bytes_of(key), &mut bytes_of_mut(&mut value)[..self.raw.stride()])?;
        Ok(found.then_some(value))
    }

    /// Adds or replaces an entry.
    pub fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.raw.put(bytes_of(key), &bytes_of(value)[..self.raw.stride()])
    }

    /// Adds or replaces entries in order, many in each system call. After an error, some may be written.
    pub fn put_all(&self, entries: impl IntoIterator<Item = (K, V)>) -> io::Result<()> {
        let mut entries = entries.into_iter().peekable();
        while entries.peek().is_some() {
            let (keys, values): (Vec<K>, Vec<V>) = entries.by_ref().take(BATCH).unzip();
            self.raw.put(cast_slice(&keys), cast_slice(&values))?;
        }
        Ok(())
    }

    /// Removes an entry, and says whether there was one.
    pub fn delete(&self, key: &K) -> io::Result<bool> {
        self.raw.delete(bytes_of(key))
    }

    /// Visits every entry, in little memory.
    pub fn scan(&self, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        let mut visit = |key: &K, value: &V| {
            if !(self.is_hidden)(key) {
                visit(key, value);
            }
        };
        if self.raw.stride() < size_of::<V>() {
            return self.scan_shorter(visit);
        }
        let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
        self.raw.scan(cast_slice_mut(&mut keys), cast_slice_mut(&mut values), |keys, values| {
            cast_slice(keys).iter().zip(cast_slice(values)).for_each(|(key, value)| visit(key, value));
        })
    }

    fn scan_shorter(&self, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        let mut value = V::zeroed();
        self.raw.scan_bytes(|keys, values| {
            for (key, stored) in keys.chunks(size_of::<K>()).zip(values.chunks(self.raw.stride())) {
                bytes_of_mut(&mut value)[..stored.len()].copy_from_slice(stored);
                visit(&pod_read_unaligned(key), &value);
            }
        })
    }

    /// Every entry, in no order.
    pub fn dump<C: Default + Extend<(K, V)>>(&self) -> io::Result<C> {
        let mut entries = C::default();
        self.scan(|&key, &value| entries.extend([(key, value)]))?;
        Ok(entries)
    }
}

impl<K, V> AsRef<RawMap> for Map<K, V> {
    fn as_ref(&self) -> &RawMap {
        &self.raw
    }
}

impl<V> AsRef<RawMap> for Cell<V> {
    fn as_ref(&self) -> &RawMap {
        &self.raw
    }
}

impl AsRef<Self> for RawMap {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl RawMap {
    /// Visits every entry, as batches of keys and of their values.
    pub(super) fn scan_bytes(&self, visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        let buffer = |size| vec![0; BATCH * size];
        self.scan(&mut buffer(self.shape().key_size as usize), &mut buffer(self.stride()), visit)
    }
}

/// An array of one `V`, or of one for each CPU.
#[derive(Clone, Debug)]
pub struct Cell<V> {
    raw: RawMap,
    types: PhantomData<fn() -> V>,
}

impl<V: Pod> Cell<V> {
    /// Fails unless the size is that of `V`.
    pub fn new(raw: RawMap) -> io::Result<Self> {
        check::<u32, V>(&raw, raw.shape().value_size as usize)?;
        Ok(Self { raw, types: PhantomData })
    }

    /// The map without its type.
    pub fn raw(&self) -> &RawMap {
        &self.raw
    }

    /// The value, or the first CPU's.
    pub fn get(&self) -> io::Result<V> {
        Ok(self.each_cpu()?[0])
    }

    /// Each CPU's value.
    pub fn each_cpu(&self) -> io::Result<Vec<V>> {
        let mut bytes = vec![0; self.raw.stride()];
        self.raw.get(&[0; 4], &mut bytes)?;
        let values = bytes.chunks(size_of::<V>().next_multiple_of(8));
        Ok(values.map(|value| pod_read_unaligned(&value[..size_of::<V>()])).collect())
    }

    /// Overwrites the value of an array that is not per-CPU. A program may see a mixture meanwhile.
    pub fn set(&self, value: &V) -> io::Result<()> {
        self.raw.put(&[0; 4], bytes_of(value))
    }
}

/// How full a map is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fill {
    /// How many entries it has. `None` for an array or a ring buffer, whose size is fixed.
    pub entries: Option<u32>,
    /// How many it can have, or for a ring buffer its bytes.
    pub capacity: u32,
    /// The bytes that the kernel charges for it. Before Linux 6.4, that is an estimate for a full map.
    pub memory: u64,
}

impl Fill {
    /// Counts the entries of `map`, which means reading them all.
    pub fn of(map: &RawMap) -> io::Result<Self> {
        let shape = map.shape();
        let mut entries = None;
        if [BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_LRU_HASH, BPF_MAP_TYPE_LPM_TRIE]
            .into_iter()
            .any(|it| shape.is(it))
        {
            let count = entries.insert(0);
            map.scan_bytes(|keys, _| *count += keys.len() as u32 / shape.key_size)?;
        }
        Ok(Self { entries, capacity: shape.capacity, memory: Self::memory(map)? })
    }

    /// The bytes that the kernel charges for `map`.
    pub fn memory(map: &RawMap) -> io::Result<u64> {
        let info = fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", map.as_fd().as_raw_fd()))?;
        let bytes = info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok());
        bytes.ok_or_else(|| io::Error::other("the kernel does not report the memory usage of BPF maps"))
    }
}
