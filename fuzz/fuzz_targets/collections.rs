//! Collections in a pool against std's.

#![no_main]

#[path = "../../tests/alloc/model.rs"]
mod model;

use cuda_allocator::{Device, DeviceArenaAlloc, PinnedAlloc};

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let Some((&setup, script)) = script.split_first() else { return };
    let limit = [2, 4, 16, 1024][usize::from(setup / 2 % 4)] << 20;
    // On the host, these two have the two kinds of source: segments, and one address range.
    if setup % 2 == 0 {
        let alloc = PinnedAlloc::builder(&Device::host()).limit(limit).build().unwrap();
        model::run(&alloc, script, || _ = alloc.trim());
        alloc.trim();
        assert_eq!((alloc.stats().in_use, alloc.stats().reserved), (0, 0));
    } else {
        let alloc = DeviceArenaAlloc::builder(&Device::host()).limit(limit).build().unwrap();
        model::run(&alloc, script, || _ = alloc.trim());
        alloc.trim();
        assert_eq!((alloc.stats().in_use, alloc.stats().reserved), (0, 0));
    }
});
