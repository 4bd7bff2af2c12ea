//! A kernel walks a tree of boxes that point to each other.

use std::ops::Range;

use cuda_allocator::{
    CudaAlloc, OnDevice,
    collections::{Box, Vec},
    cudarc::driver::PushKernelArg,
};

use crate::support::gpu::{GRID, Rig};

/// As in `kernels.cu`. A link is a device address, or 0.
#[repr(C)]
struct Node {
    left: u64,
    right: u64,
    key: u64,
    value: u64,
}

/// Builds a search tree of the even keys `2 * i`, and gives its root's link. `nodes` owns the boxes.
fn build<A: CudaAlloc>(
    indices: Range<u64>,
    nodes: &mut std::vec::Vec<Box<Node, A>>,
    alloc: &A,
    link: &impl Fn(&Node) -> u64,
) -> u64 {
    if indices.is_empty() {
        return 0;
    }
    let middle = indices.start.midpoint(indices.end);
    let [left, right] =
        [indices.start..middle, middle + 1..indices.end].map(|half| build(half, nodes, alloc, link));
    nodes.push(Box::new_in(Node { left, right, key: 2 * middle, value: middle + 1 }, alloc.clone()));
    link(nodes.last().unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_searches_a_tree_of_boxes() {
    let rig = Rig::new();
    let (stream, keys) = (&rig.streams[0], 20_000);
    with_each!(alloc in rig.[pinned, managed] {
        let mut nodes = std::vec::Vec::new();
        let root = build(0..keys / 2, &mut nodes, alloc, &|node| alloc.device_address(node).unwrap());
        let mut values = OnDevice::<Vec<u64, _>>::zeroed(&rig.arena, keys as usize, stream).unwrap();
        let mut launch = stream.launch_builder(rig.kernels.get("search_tree"));
        // SAFETY: every link is to a box in `nodes`, which is left alone until `into_host` has waited.
        unsafe { launch.arg(&root).arg(&mut values).arg(&keys).launch(GRID) }.unwrap();
        let values = values.into_host().unwrap();
        drop(nodes);
        assert!(values.into_iter().eq((0..keys).map(|key| if key % 2 == 0 { key / 2 + 1 } else { 0 })));
    });
}
