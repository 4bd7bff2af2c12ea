//! A table against the mock driver.

use cuda_allocator::{Error, IntoDevice, KernelSet, PinnedAlloc};

use crate::support::mock::{gpus, with_mock};

#[test]
fn a_table_is_not_shared_between_gpus_at_once() {
    with_mock(|mock| {
        let [owner, peer, ..] = gpus(mock);
        let (home, foreign) = (owner.default_stream().unwrap(), peer.default_stream().unwrap());
        let set = KernelSet::<u64, _>::with_capacity(PinnedAlloc::new(&owner).unwrap(), 10).unwrap();
        let mut set = set.into_device(&home).unwrap();
        let refused = set.on_streams(&[&home, &foreign], |_| ());
        assert!(matches!(refused, Err(Error::WrongDevice { stream: 1, memory: 0, .. })), "{refused:?}");
        assert_eq!(set.on_streams(&[&home], |_| 7), Ok(7));
    });
}
