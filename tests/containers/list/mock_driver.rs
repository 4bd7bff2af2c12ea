//! A gather against the mock driver.

use cuda_allocator::{DeviceArenaAlloc, Error, KernelHeap, KernelList, OnDevice, collections::Vec};

use crate::support::{MIB, graphs::capture, mock::with_mock, subject::Subject};

#[test]
fn a_gather_on_a_stream_that_has_yet_to_join_leaves_the_capture_whole() {
    with_mock(|mock| {
        let device = mock.device(None);
        mock.relax_capture_mode();
        let (context, arena) = (device.context().unwrap(), DeviceArenaAlloc::limited(&device, 64 * MIB));
        let [origin, other] = [(); 2].map(|()| context.new_stream().unwrap());
        let heap = KernelHeap::new(&arena, 4 * MIB).unwrap();
        let lists = OnDevice::<Vec<KernelList<u32>, _>>::zeroed(&arena, 4, &other).unwrap();
        let (_, gathered) = capture(&origin, || Ok(heap.gather(&lists, &arena))).unwrap();
        assert!(matches!(gathered, Err(Error::Capturing { .. })));
    });
}
