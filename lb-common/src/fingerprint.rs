//! The `direct` map: an array of fingerprints of the connections that are not for a Service.
//!
//! A fingerprint has 47 bits of the [hash](crate::hash::flow) of a flow key at its top. The datapath uses the rest.

/// The size of the array.
pub const SLOTS: u32 = 1 << 16;

/// How many low bits are not of the hash.
pub const SPARE_BITS: u32 = 17;

/// Where the fingerprint for this hash goes.
#[inline(always)]
pub const fn slot(hash: u64) -> u32 {
    (hash >> 48) as u32 % SLOTS
}

/// The fingerprint for this hash, with its spare bits zero.
#[inline(always)]
pub const fn of(hash: u64) -> u64 {
    hash << SPARE_BITS
}

/// Whether `fingerprint` was made from this hash.
#[inline(always)]
pub const fn matches(fingerprint: u64, hash: u64) -> bool {
    (fingerprint ^ of(hash)) >> SPARE_BITS == 0
}
