//! The kernels of `kernels.cu` that are tested in Rust too.
#![cfg(target_arch = "nvptx64")]
#![no_std]
#![feature(abi_ptx)]

#[path = "../float_keys.rs"]
mod float_keys;

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_allocator_kernel::{GlobalHeap, Insertion, Set, Table, grid_stride};

#[global_allocator]
static HEAP: GlobalHeap = GlobalHeap;

const INSERT: u32 = 0;
const ERASE: u32 = 1;
const GET: u32 = 2;
const FIND: u32 = 3;
const PRESENT: u32 = 1;
const FULL: u32 = 2;
const ABSENT: u32 = 3;

macro_rules! kernel {
    ($name:ident($table:ident, $index:pat, $call:ident, $key:ident: $K:ty, $value:ident: $V:ty) $outcome:block) => {
        /// # Safety
        /// The arrays have `len` elements.
        #[unsafe(no_mangle)]
        pub unsafe extern "ptx-kernel" fn $name(
            $table: Table<$K, $V>,
            calls: *mut u32,
            keys: *mut $K,
            values: *mut $V,
            len: usize,
        ) {
            for index in grid_stride(len) {
                let $index = index;
                // SAFETY: the index is in range, and no other thread has it.
                let ($call, $key, $value) =
                    unsafe { (&mut *calls.add(index), &mut *keys.add(index), &mut *values.add(index)) };
                *$call = $outcome;
            }
        }
    };
}

macro_rules! kernels {
    ($($apply:ident, $visit:ident: $K:ty, $V:ty;)*) => {$(
        kernel!($apply(table, _, call, key: $K, value: $V) {
            let outcome = |found: Option<()>, otherwise| found.map_or(otherwise, |()| PRESENT);
            match *call {
                INSERT => table.insert(key, *value) as u32,
                ERASE => outcome(table.remove(key).then_some(()), ABSENT),
                GET => outcome(table.get(key).map(|found| *value = found), ABSENT),
                FIND if !table.contains(key) => ABSENT,
                FIND => outcome(table.find(key).map(|it| *value = it.each_ref().map(|it| it.load(Relaxed))), FULL),
                _ => {
                    let sum = table.find_or_insert(key, Default::default());
                    outcome(sum.map(|sum| _ = sum[0].fetch_add(value[0], Relaxed)), FULL)
                }
            }
        });
        kernel!($visit(table, slot, call, key: $K, value: $V) {
            let otherwise = if slot < table.slots() { ABSENT } else { FULL };
            table.at_slot(slot).map(|entry| (*key, *value) = entry).map_or(otherwise, |()| PRESENT)
        });
    )*};
}

kernels! {
    apply_4_4, visit_4_4: u32, [u32; 1];
    apply_8_8, visit_8_8: u64, [u64; 1];
    apply_12_4, visit_12_4: [u32; 3], [u32; 1];
    apply_16_24, visit_16_24: u128, [u64; 3];
}

#[unsafe(no_mangle)]
pub extern "ptx-kernel" fn add_to_set(set: Set<u128>, added: &AtomicU64, len: usize) {
    for number in grid_stride(len) {
        if set.add(&(number as u128 / 2)) == Insertion::Added {
            added.fetch_add(1, Relaxed);
        }
    }
}

macro_rules! count_rows {
    ($($name:ident: $K:ty),*) => {$(
        /// # Safety
        /// There are `len` keys.
        #[unsafe(no_mangle)]
        pub unsafe extern "ptx-kernel" fn $name(
            counts: Table<$K, u32>,
            seen: Set<$K>,
            keys: *const $K,
            len: usize,
            _by_subtotals: u32,
        ) {
            for index in grid_stride(len) {
                // SAFETY: the index is in range.
                let key = unsafe { &*keys.add(index) };
                let _ = seen.add(key);
                if let Some(count) = counts.find_or_insert(key, 0) {
                    count.fetch_add(1, Relaxed);
                }
            }
        }
    )*};
}

count_rows!(
    count_halves: half::f16,
    count_floats: f32,
    count_doubles: f64,
    count_points: [f32; 3],
    count_readings: float_keys::Reading
);
