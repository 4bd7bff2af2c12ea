//! The kernels of the differential tests. Each feature makes a module of its own, which the driver compiles sooner.
#![cfg(target_arch = "nvptx64")]
#![no_std]
#![feature(abi_ptx, core_intrinsics)]
#![allow(internal_features, reason = "`core` has no stable `trunc` or `mul_add`")]
#![allow(dead_code, unused_imports, unused_macros, reason = "each feature uses only a part")]

extern crate alloc;

mod case;
#[cfg(feature = "costs")]
mod costs;
#[cfg(feature = "threads")]
mod threads;

use cuda_allocator_kernel::{GlobalHeap, grid_stride, hashbrown};

#[global_allocator]
static HEAP: GlobalHeap = GlobalHeap;

macro_rules! groups {
    ($($feature:literal: $group:ident,)*) => {$(
        #[cfg(feature = $feature)]
        mod $group;

        /// Runs one case on every input.
        ///
        /// # Safety
        /// Both arrays have `len` elements.
        #[cfg(feature = $feature)]
        #[unsafe(no_mangle)]
        pub unsafe extern "ptx-kernel" fn $group(
            list: usize,
            case: usize,
            inputs: *const case::Input,
            digests: *mut u128,
            len: usize,
        ) {
            for index in grid_stride(len) {
                // SAFETY: the index is below `len`, and is this thread's alone.
                unsafe { *digests.add(index) = ($group::CASES[list][case].run)(&*inputs.add(index)) };
            }
        }
    )*};
}

groups! {
    "atomics": atomics,
    "big_integers": big_integers,
    "collections": collections,
    "floats": floats,
    "formatting": formatting,
    "integers": integers,
    "json": json,
    "slices": slices,
    "text": text,
}
