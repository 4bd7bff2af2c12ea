//! The `Allocator` contract.

use cuda_allocator::{Backing, Device, Error};

use crate::{MIB, Subject, contents, layout};

pub fn every_size_at_every_alignment_is_aligned_disjoint_and_writable<A: Subject>(device: &Device) {
    let alloc = A::limited(device, 128 * MIB);
    let layouts =
        [0, 1, 32, 1000].into_iter().flat_map(|size| (0..=21).map(move |log| layout(size, 1 << log)));
    let blocks: Vec<_> = layouts.map(|layout| (alloc.allocate_zeroed(layout).unwrap(), layout)).collect();
    for (stamp, &(block, layout)) in blocks.iter().enumerate() {
        assert_eq!((block.len(), block.addr().get() % layout.align()), (layout.size(), 0));
        // SAFETY: the block is live.
        unsafe { contents(block) }.fill(stamp as u8);
    }
    for (stamp, (block, layout)) in blocks.into_iter().enumerate() {
        // SAFETY: the block is live until it is freed here.
        unsafe {
            assert!(contents(block).iter().all(|&byte| byte == stamp as u8), "{layout:?}");
            alloc.deallocate(block.cast(), layout);
        }
    }
    assert_eq!(alloc.stats().in_use, 0);
}

pub fn blocks_are_aligned_as_cuda_libraries_assume<A: Subject>(device: &Device) {
    let alloc = A::limited(device, 128 * MIB);
    let sizes = (1..1100).chain([4097, 33_000, MIB + 1]);
    for block in sizes.map(|size| alloc.hold(size).unwrap()).collect::<Vec<_>>() {
        let align = if block.capacity() >= 256 { 256 } else { 16 };
        let addresses = [block.as_ptr() as u64, alloc.device_address(block.as_ptr()).unwrap()];
        assert_eq!(addresses.map(|address| address % align), [0, 0], "{} bytes", block.capacity());
    }
}

pub fn contents_survive_growing_shrinking_and_realigning<A: Subject>(device: &Device) {
    let alloc = A::limited(device, 64 * MIB);
    let shapes =
        [(0, 1), (1, 1), (17, 64), (300, 1), (300, 8192), (40_000, 16), (MIB + 9, 2 * MIB), (3 * MIB, 1)];
    let pattern: Vec<_> = (0..3 * MIB).map(|index| (index % 251) as u8 + 1).collect();
    for (old, new) in
        shapes.iter().flat_map(|old| shapes.map(|new| (layout(old.0, old.1), layout(new.0, new.1))))
    {
        let kept = old.size().min(new.size());
        // SAFETY: each call is given the live block with its current layout.
        unsafe {
            let block = alloc.allocate_zeroed(old).unwrap();
            contents(block).copy_from_slice(&pattern[..old.size()]);
            let resize = if new.size() >= old.size() { A::grow_zeroed } else { A::shrink };
            let block = resize(&alloc, block.cast(), old, new).unwrap();
            assert_eq!((block.len(), block.addr().get() % new.align()), (new.size(), 0));
            assert!(contents(block)[..kept] == pattern[..kept], "{old:?} to {new:?}");
            assert!(contents(block)[kept..] == vec![0; new.size() - kept], "{old:?} to {new:?}");
            assert_eq!(alloc.stats().in_use, new.size());
            alloc.deallocate(block.cast(), new);
        }
    }
}

pub fn zeroed_memory_is_zero_even_when_reused<A: Subject>(device: &Device) {
    let alloc = A::limited(device, 64 * MIB);
    for len in [1, 1000, MIB] {
        let dirty = alloc.copied(&vec![u32::MAX; len]).unwrap();
        assert!(dirty[..] == vec![u32::MAX; len]);
        let address = dirty.as_ptr();
        drop(dirty);
        let clean = alloc.zeroed::<u32>(len).unwrap();
        assert!(clean.as_ptr() == address && clean[..] == vec![0; len]);
    }
}

pub fn a_large_block_grows_and_shrinks_in_place<A: Subject>(device: &Device) {
    let alloc = A::builder(device).limit(32 * MIB).reserve(32 * MIB).build().unwrap();
    let mut block = alloc.zeroed::<u8>(100_000).unwrap();
    let address = block.as_ptr();
    block.try_reserve_exact(30 * MIB).unwrap();
    assert_eq!(block.as_ptr(), address);
    block.shrink_to_fit();
    assert_eq!(block.as_ptr(), address);
    assert!(alloc.stats().largest_free > 31 * MIB);
}

pub fn foreign_pointers_have_no_device_address<A: Subject>(device: &Device) {
    let [alloc, other] = [(); 2].map(|()| A::limited(device, 4 * MIB));
    assert_eq!(alloc.backing(), if device.context().is_some() { A::ON_GPU } else { Backing::Host });
    let (own, foreign) = (alloc.hold(100).unwrap(), other.hold(100).unwrap());
    let base = alloc.device_address(own.as_ptr()).unwrap();
    assert_eq!(alloc.device_address(own.as_ptr().wrapping_add(99)), Ok(base + 99));
    for ptr in [foreign.as_ptr(), &0u8, std::ptr::null(), std::ptr::dangling(), usize::MAX as *const u8] {
        assert!(
            matches!(alloc.device_address(ptr), Err(Error::ForeignPointer { address, .. }) if address == ptr.addr())
        );
    }
}
