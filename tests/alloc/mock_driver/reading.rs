//! Reading into a pool that runs out below its limit.

use std::io::{self, ErrorKind, Read};

use cuda_allocator::{DeviceArenaAlloc, collections::Vec, ext::ReadExt};

use crate::{MIB, support::mock::with_mock};

#[test]
fn a_long_reader_is_refused_soon_after_the_card_is_full() {
    with_mock(|mock| {
        let device = mock.device(None);
        let _other =
            DeviceArenaAlloc::builder(&device).limit(1000 * MIB).reserve(1000 * MIB).build().unwrap();
        let arena = DeviceArenaAlloc::builder(&device).limit(usize::MAX).build().unwrap();
        let mut vec = Vec::new_in(&arena);
        vec.push(7);

        let len = 600 * MIB as u64;
        let mut reader = io::repeat(1).take(len);
        assert_eq!(reader.read_to_end_in(&mut vec).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(vec, [7]);
        // The card has 24 MiB left, and the refused request was for at most twice that.
        assert!(len - reader.limit() <= 73 * MIB as u64, "{} bytes were read", len - reader.limit());
    });
}
