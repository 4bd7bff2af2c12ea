use std::hash::BuildHasher;

use hashbrown::hash_map::RawEntryMut;

use super::*;
use crate::{
    alloc::{PinnedAlloc, hasher::DeviceHashState},
    error::Error,
    heap::compile::load_as_plain_cpp,
    sys::device::Device,
};

type Map<K, V> = DeviceHashMap<K, V, PinnedAlloc>;

/// Sizes around the small tables' special cases, and full tables.
const SIZES: [usize; 12] = [0, 1, 3, 4, 7, 8, 14, 15, 28, 56, 200, 14_336];

/// `len` entries, less every third if `tombstones`.
fn filled<K: DeviceKey, V: AnyBitPattern>(len: usize, tombstones: bool, key: fn(usize) -> K) -> Map<K, V> {
    let alloc = PinnedAlloc::new(&Device::host()).unwrap();
    let mut map = Map::with_hasher_in(DeviceHashState::with_seed(len as u64), alloc);
    map.extend((0..len).map(|i| (key(i), V::zeroed())));
    for i in (0..len).step_by(3).filter(|_| tombstones) {
        map.remove(&key(i));
    }
    map
}

#[test]
fn the_hash_is_as_specified() {
    // The first output of SplitMix64 from a state of 0.
    assert_eq!(DeviceHashState::with_seed(0).hash_one(0x9e37_79b9_7f4a_7c15_u64), 0xe220_a839_7b1d_cdaf);
    let state = DeviceHashState::with_seed(5);
    assert_eq!(state.hash_one(-1i8), state.hash_one(255u64));
    assert_eq!(state.hash_one(-1i32), DeviceHashState::with_seed(0).hash_one(0xffff_ffff_u64 ^ 5));
}

#[test]
fn the_extent_is_the_block_that_hashbrown_allocated() {
    fn check<K: DeviceKey, V: AnyBitPattern>(key: fn(usize) -> K) {
        for len in SIZES {
            let mut map = filled::<K, V>(len, true, key);
            let (extent, _) = map.locate().unwrap();
            let in_use = map.allocator().stats().in_use;
            assert_eq!(extent.sent, if map.is_empty() { 0 } else { in_use });
        }
    }
    check::<u8, ()>(|i| i as u8);
    check::<u8, [u8; 4]>(|i| i as u8);
    check::<i16, u64>(|i| -(i as i16));
    check::<u64, [u32; 33]>(|i| i as u64);
}

#[test]
fn a_table_that_a_probe_would_misread_is_refused() {
    let mut map = filled::<u32, u32>(0, false, |i| i as u32);
    let wrong_hash = !map.hasher().hash_one(1u32);
    let RawEntryMut::Vacant(entry) = map.raw_entry_mut().from_hash(wrong_hash, |_| false) else { panic!() };
    entry.insert_hashed_nocheck(wrong_hash, 1, 1);
    assert!(matches!(map.locate(), Err(Error::MapLayout { .. })));
}

fn agrees_with_get<K: DeviceKey, V: AnyBitPattern>(
    library: &libloading::Library,
    name: &str,
    key: fn(usize) -> K,
) {
    // SAFETY: that is the type of the functions in `probe.cpp`.
    let find = unsafe { library.get::<unsafe extern "C" fn(&TableView, K) -> *const V>(name) }.unwrap();
    for (len, tombstones) in SIZES.into_iter().flat_map(|len| [(len, false), (len, true)]) {
        let mut map = filled::<K, V>(len, tombstones, key);
        let (extent, _) = map.locate().unwrap();
        let view = match map.is_empty() {
            true => TableView::default(),
            // SAFETY: the extent starts at the map's block.
            false => unsafe { Table::of(&map, extent.base) }
                .unwrap()
                .view(extent.base.as_ptr().expose_provenance() as u64),
        };
        for key in (0..2 * len + 50).map(key) {
            // SAFETY: the view is of a live table of these types, at the CPU's addresses.
            let found = unsafe { find(&view, key) };
            assert_eq!(found, map.get(&key).map_or(ptr::null(), ptr::from_ref), "{name}, {len}");
        }
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_header_as_plain_cpp_agrees_with_get() {
    let library = load_as_plain_cpp(include_str!("probe.cpp"));
    agrees_with_get::<i8, [u8; 4]>(&library, "find_i8", |i| i as i8);
    agrees_with_get::<i16, u64>(&library, "find_i16", |i| -(i as i16));
    agrees_with_get::<u32, u32>(&library, "find_u32", |i| (i as u32) << 12);
    agrees_with_get::<i64, u8>(&library, "find_i64", |i| -7 * i as i64);
}
