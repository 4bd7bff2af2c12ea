//! A kernel heap's memory when a capture forbids waiting, and the compiler's absence.

use cuda_allocator::{CompileOptions, DeviceArenaAlloc, Error, KernelHeap};

use super::rig::{Attribute, Mock, with_mock};
use crate::MIB;

fn arena(mock: &Mock, denied: Option<Attribute>) -> DeviceArenaAlloc {
    DeviceArenaAlloc::builder(&mock.device(denied)).limit(16 * MIB).build().unwrap()
}

#[test]
fn a_heap_dropped_during_a_capture_is_released_by_the_next_wait() {
    let waits: [fn(&DeviceArenaAlloc); 5] = [
        |arena| assert!(arena.trim() >= 10 * MIB),
        |arena| drop(arena.try_zeroed_vec::<u8>(12 * MIB).unwrap()),
        |arena| drop(KernelHeap::new(arena, 12 * MIB).unwrap()),
        |arena| KernelHeap::new(arena, MIB).unwrap().reset().unwrap(),
        |_| {},
    ];
    with_mock(|mock| {
        for (denied, wait) in
            [None, Some(Attribute::VirtualMemory)].into_iter().flat_map(|it| waits.map(|wait| (it, wait)))
        {
            let arena = arena(mock, denied);
            let heap = KernelHeap::new(&arena, 10 * MIB).unwrap();
            let before = (arena.stats().reserved, mock.held.get());
            mock.capturing.set(1);
            drop(heap);
            assert!(matches!(arena.last_error(), Some(Error::Capturing { .. })));
            assert_eq!((arena.trim(), (arena.stats().reserved, mock.held.get())), (0, before));
            mock.capturing.set(0);
            wait(&arena);
            drop(arena);
            assert_eq!(mock.held.get(), 0);
        }
    });
}

#[test]
fn a_heap_that_takes_its_arena_along_is_released_by_another() {
    with_mock(|mock| {
        let heap = KernelHeap::new(&arena(mock, None), 10 * MIB).unwrap();
        mock.capturing.set(1);
        drop(heap);
        mock.capturing.set(0);
        assert_eq!(mock.held.get(), 3, "its addresses, its memory and their mapping");
        assert_eq!(arena(mock, None).trim(), 0, "that counts only its own memory");
        assert_eq!(mock.held.get(), 0);
    });
}

#[test]
fn a_release_needs_no_wait_for_the_context() {
    with_mock(|mock| {
        let (arena, stream) = (arena(mock, None), mock.device(None).context().unwrap().default_stream());
        let heap = KernelHeap::new(&arena, 10 * MIB).unwrap();
        mock.capturing.set(1);
        // SAFETY: no kernel has used it.
        unsafe { heap.release_on(&[&stream]) }.unwrap();
        assert_eq!((arena.stats().reserved, arena.last_error()), (0, None));
        drop(arena);
        assert_eq!(mock.held.get(), 0);
    });
}

#[test]
fn the_advice_to_install_nvrtc_names_the_drivers_version() {
    with_mock(|mock| {
        mock.version.set(12_040);
        let error = CompileOptions::new().image("", (9, 0)).unwrap_err();
        assert!(matches!(error, Error::NoCompiler { major: 12, .. }), "{error}");
        assert!(!error.to_string().contains("13"), "{error}");
    });
}

#[test]
fn a_heap_grows_until_the_limit_refuses_it() {
    with_mock(|mock| {
        let arena = DeviceArenaAlloc::builder(&mock.device(None)).limit(64 * MIB).build().unwrap();
        let mut heap = KernelHeap::new(&arena, MIB).unwrap();
        for bytes in [64 * MIB, 1500 * MIB] {
            assert!(matches!(heap.grow(bytes), Err(Error::LimitReached { .. })));
        }
        assert!(heap.grow(58 * MIB).is_ok() && arena.stats().reserved > 58 * MIB);
    });
}
