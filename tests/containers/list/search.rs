//! A search that fills a set and lists of unknown size in the same launch.

use std::mem;

use cuda_allocator::{KernelHeap, KernelList, KernelSet, OnDevice, Result, cudarc::driver::PushKernelArg};

use super::rig::{Rig, launch};

/// A state that is in the set but not in a list would be lost, so no launch may be repeated.
#[test]
#[ignore = "needs a GPU"]
fn every_order_of_eleven_pancakes_is_reached_once() -> Result<()> {
    const SORTED: u64 = 0xa98_7654_3210;
    let rig = Rig::new()?;
    let heap = KernelHeap::growing(&rig.arena)?;
    let mut seen = OnDevice::<KernelSet<u64, _>>::with_capacity(rig.arena.clone(), 0, &rig.stream)?;
    let (mut frontier, mut sizes) = (rig.upload(&[SORTED])?, Vec::new());
    while !frontier.is_empty() {
        let (mut next, count) = (rig.zeroed::<KernelList<u64>>(1)?, frontier.len());
        // SAFETY: the arguments match the kernel's.
        unsafe { launch!(rig, "flip_pancakes", count, &heap, &mut seen, &frontier, &count, &mut next) }?;
        heap.check().and(seen.check())?;
        sizes.push(mem::replace(&mut frontier, heap.gather(&next, &rig.arena)?.values).len());
    }
    // No order needs more than thirteen flips.
    assert_eq!((sizes.len(), sizes.iter().sum(), seen.count()?), (14, 39_916_800, 39_916_800));
    Ok(())
}
