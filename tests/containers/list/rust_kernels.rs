//! Lists in kernels that are written in Rust, from the crate in `rust/`.

use std::sync::LazyLock;

use cuda_allocator::{KernelHeap, Result};

use super::{
    appending::{exhaust_and_grow, fill_clear_and_refill},
    rig::{MIB, Model, Rig, skewed},
};
use crate::support::kernel_crates;

fn in_rust(rig: &Rig, heap: &KernelHeap) -> Result<Rig> {
    static PTX: LazyLock<String> = LazyLock::new(|| kernel_crates::ptx("lists"));
    Ok(Rig { module: heap.link(PTX.as_str().into())?, ..rig.clone() })
}

#[test]
#[ignore = "needs a GPU and rust-src"]
fn rust_fills_reads_clears_and_frees_lists() -> Result<()> {
    let rig = Rig::new()?;
    let heap = rig.heap(128 * MIB)?;
    fill_clear_and_refill(&in_rust(&rig, &heap)?, &heap, "push", 100_000)
}

#[test]
#[ignore = "needs a GPU and rust-src"]
fn rust_survives_a_full_heap_and_goes_on_after_growth() -> Result<()> {
    let rig = Rig::new()?;
    let mut heap = rig.heap(2 * MIB)?;
    exhaust_and_grow(&in_rust(&rig, &heap)?, &mut heap, "push", 5000)
}

#[test]
#[ignore = "needs a GPU and rust-src"]
fn rust_and_cpp_share_lists() -> Result<()> {
    let cpp = Rig::new()?;
    let heap = cpp.heap(64 * MIB)?;
    let (rust, mut model) = (in_rust(&cpp, &heap)?, Model::new(&cpp, 5000)?);
    for (seed, (writer, reader)) in (0..).zip([(&rust, &cpp), (&cpp, &rust), (&rust, &cpp)]) {
        assert_eq!(model.push(writer, &heap, "push", &skewed(200_000, 5000, seed))?, 0);
        model.check(reader, &heap)?;
    }
    model.finish(&cpp, &heap)
}
