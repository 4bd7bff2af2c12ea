//! The pools and the process: `fork`, and RAM.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_allocator::{Device, DeviceArenaAlloc, Error, ManagedAlloc, PinnedAlloc};

use crate::{MIB, Subject};

/// Runs `check` in a child process.
pub fn in_child(check: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the child leaves through `_exit`, and an alarm ends it if it finds a lock held.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(30);
                libc::_exit(catch_unwind(AssertUnwindSafe(check)).is_err().into())
            }
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    assert_eq!(status, 0);
}

fn a_child_is_refused_and_leaves_the_parent_whole<A: Subject>(device: &Device) {
    let mut owner = Some(A::limited(device, 64 * MIB));
    let mut kept = owner.as_ref().map(|alloc| alloc.copied(&[7u8; 100]).unwrap());
    in_child(|| {
        let (alloc, mut kept) = (owner.take().unwrap(), kept.take().unwrap());
        assert_eq!(alloc.zeroed::<u8>(100).unwrap_err(), alloc.device_address(kept.as_ptr()).unwrap_err());
        assert!(
            matches!(alloc.last_error(), Some(Error::Forked { .. })) && kept.try_reserve_exact(1).is_err()
        );
        assert_eq!((alloc.trim(), alloc.available(), alloc.stats().reserved), (0, 0, 0));
        drop((kept, alloc));
        assert!(A::limited(&Device::host(), 2 * MIB).hold(1).is_ok());
    });
    assert!(kept.unwrap()[..] == [7; 100] && owner.unwrap().zeroed::<u8>(8 * MIB).is_ok());
}

#[test]
fn fork_on_the_host() {
    a_child_is_refused_and_leaves_the_parent_whole::<PinnedAlloc>(&Device::host());
    a_child_is_refused_and_leaves_the_parent_whole::<DeviceArenaAlloc>(&Device::host());
}

#[test]
#[ignore = "needs a GPU"]
fn fork_on_a_gpu() {
    let device = Device::cuda(0).unwrap();
    a_child_is_refused_and_leaves_the_parent_whole::<PinnedAlloc>(&device);
    a_child_is_refused_and_leaves_the_parent_whole::<ManagedAlloc>(&device);
    a_child_is_refused_and_leaves_the_parent_whole::<DeviceArenaAlloc>(&device);
}

/// In a child, so that other tests' pools do not share the budget. No memory is touched.
#[test]
fn default_limits_hold_for_all_pools_together() {
    in_child(|| {
        let [first, second] = [(); 2].map(|()| PinnedAlloc::new(&Device::host()).unwrap());
        let most = first.stats().limit / 3 * 2;
        let block = first.hold(most).unwrap();
        assert!(matches!(second.hold(most), Err(Error::NotEnoughMemory { .. })));
        assert!(
            PinnedAlloc::limited(&Device::host(), 2 * most).hold(most).is_ok(),
            "a limit of its own opts out"
        );
        drop(block);
        first.trim();
        assert!(second.hold(most / 2).is_ok());
    });
}

#[test]
fn trim_gives_back_the_ram_of_an_arenas_free_pages() {
    let is_resident = |address: usize| {
        let mut flag = 0;
        // SAFETY: one page is asked about, and there is room for one flag.
        assert_eq!(unsafe { libc::mincore(address as *mut _, 1, &mut flag) }, 0);
        flag & 1 == 1
    };
    let arena = DeviceArenaAlloc::builder(&Device::host()).limit(64 * MIB).reserve(64 * MIB).build().unwrap();
    let [kept, freed] = [2 * MIB, 60 * MIB].map(|size| arena.try_copy_slice(&vec![7u8; size]).unwrap());
    let (beside_kept, released) = (freed.as_ptr().addr() + 2 * MIB, freed.as_ptr().addr() + 40 * MIB);
    assert_eq!([beside_kept, released].map(is_resident), [true; 2]);
    drop(freed);
    assert_eq!(arena.trim(), 32 * MIB);
    assert_eq!([beside_kept, released].map(is_resident), [false; 2]);
    assert!(kept[..] == vec![7; 2 * MIB]);
}
