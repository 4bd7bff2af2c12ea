//! What kernels see, and what comes back.

use cuda_allocator::{
    Error, IntoDevice, ManagedAlloc, Nested, PinnedAlloc, ZeroCopyAlloc, collections::Vec,
    cudarc::driver::PushKernelArg, ext::IteratorExt, global,
};

use super::{
    Kernels,
    model::{self, Kernel, assert_same},
    on_device,
};
use crate::support::{
    gpu::{GRID, Rig},
    subject::assert_drains,
};

#[test]
#[ignore = "needs a GPU"]
fn random_changes_on_both_sides_agree_with_std() {
    let rig = Rig::new();
    let (kernels, stream) = (Kernels::of(&rig), &rig.streams[0]);
    let pinned = |limit| PinnedAlloc::builder(rig.device).limit(limit).build().unwrap();
    model::agrees_with_std(pinned, stream, |kernel, bodies| kernels.launch(kernel, bodies));
    let managed = |limit| ManagedAlloc::builder(rig.device).limit(limit).build().unwrap();
    model::agrees_with_std(managed, stream, |kernel, bodies| kernels.launch(kernel, bodies));
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_scribbles_over_the_structs_changes_only_plain_fields() {
    let rig = Rig::new();
    with_each!(alloc in rig.[pinned, managed] {
        let (mut bodies, mut expected) = on_device(&rig, alloc, 5000);
        for kernel in [Kernel::Scribble, Kernel::Step] {
            Kernels::of(&rig).launch(kernel, &mut bodies);
            kernel.apply_to(&mut expected);
            let back = bodies.into_host().unwrap();
            assert_same(&back, &expected);
            bodies = back.into_device(&rig.streams[0]).unwrap();
        }
        Kernels::of(&rig).launch(Kernel::Scribble, &mut bodies);
        rig.streams[0].synchronize().unwrap();
        drop(bodies);
        assert_drains(alloc);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn two_hundred_thousand_structs_cross_and_return() {
    let rig = Rig::new();
    with_each!(alloc in rig.[pinned, managed] {
        let (mut bodies, mut expected) = on_device(&rig, alloc, 200_000);
        Kernels::of(&rig).launch(Kernel::Step, &mut bodies);
        Kernel::Step.apply_to(&mut expected);
        assert_same(&bodies.into_host().unwrap(), &expected);
        assert_drains(alloc);
    });
}

/// Has a kernel survey `len` lists, of which every fourth is empty, and drops them on the device.
fn survey_lists<A: ZeroCopyAlloc>(rig: &Rig, alloc: A, len: usize) {
    let stream = &rig.streams[0];
    let list = |index: usize| alloc.try_copy_slice(&[index as u32; 3][..index % 4]).unwrap();
    let lists: Nested<Vec<u32, A>, A> = (0..len).map(list).try_collect_in(alloc.clone()).unwrap().into();
    let (lists, mut figures) = (lists.into_device(stream).unwrap(), stream.alloc_zeros::<u64>(4).unwrap());
    // SAFETY: the arguments match the kernel's, which only reads the lists.
    unsafe { stream.launch_builder(&Kernels::of(rig).survey).arg(&lists).arg(&mut figures).launch(GRID) }
        .unwrap();
    drop(lists);
    let (empty, sum) = (len.div_ceil(4), (0..len).map(|index| index * (index % 4)).sum());
    assert_eq!(stream.clone_dtoh(&figures).unwrap(), [len, empty, empty, sum].map(|figure| figure as u64));
    assert_drains(&alloc);
}

#[test]
#[ignore = "needs a GPU"]
fn plain_lists_cross_from_none_to_two_million() {
    let rig = Rig::new();
    let managed = ManagedAlloc::builder(rig.device).limit(192 << 20).build().unwrap();
    for len in [0, 1, 2, 1000, 2_000_000] {
        survey_lists(&rig, &rig.pinned, len);
        survey_lists(&rig, &managed, len);
    }
    survey_lists(&rig, global::Pinned, 1000);
    survey_lists(&rig, global::Managed, 1000);
}

#[test]
#[ignore = "needs a GPU"]
fn an_array_of_another_pool_is_refused_and_the_rest_still_crosses() {
    let rig = Rig::new();
    let (mut bodies, mut expected) = model::bodies(&rig.pinned, 100);
    let stranger = PinnedAlloc::new(rig.device).unwrap().try_copy_slice(&expected[41].trail).unwrap();
    let own = std::mem::replace(&mut bodies[41].trail, stranger);
    let mut refused = bodies.try_into_device(&rig.streams[0]).unwrap_err();
    assert!(matches!(refused.error, Error::ForeignArray { item: 41, .. }), "{refused}");

    refused.collection[41].trail = own;
    let mut bodies = refused.collection.into_device(&rig.streams[0]).unwrap();
    Kernels::of(&rig).launch(Kernel::Step, &mut bodies);
    Kernel::Step.apply_to(&mut expected);
    assert_same(&bodies.into_host().unwrap(), &expected);
}
