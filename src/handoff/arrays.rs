//! `Vec` and `Box` as collections that cross.

use std::{alloc::Layout, ptr::NonNull, slice};

use allocator_api2::{boxed::Box, vec::Vec};
use bytemuck::AnyBitPattern;

use super::collection::{Collection, DeviceArray, Elements, Extent, IntoDevice};
use crate::{allocators::CudaAlloc, error::Result};

/// Describes the first `len` of `capacity` elements at `start`.
pub(super) fn extent<T>(start: *mut T, len: usize, capacity: usize) -> Extent {
    let sent = len * size_of::<T>();
    match (NonNull::new(start.cast()), Layout::array::<T>(capacity)) {
        (Some(base), Ok(layout)) if sent > 0 => Extent { base, layout, len, sent, returned: sent },
        _ => Extent { len, ..Extent::NOTHING },
    }
}

macro_rules! device_array {
    ($array:ty, $extent:expr, $elements:expr, $elements_mut:expr) => {
        // SAFETY: it is a handle and one block of elements. Being `AnyBitPattern`, they need no
        // dropping and are valid whatever their bytes.
        unsafe impl<T: AnyBitPattern, A: CudaAlloc> Collection for $array {
            type Handle = A;
            type Argument = u64;

            fn handle(&self) -> &A {
                <$array>::allocator(self)
            }

            fn locate(&mut self) -> Result<(Extent, u64)> {
                let extent: Extent = $extent(self);
                Ok((extent, extent.device_address(self.handle().pool())?))
            }
        }

        impl<T: AnyBitPattern, A: CudaAlloc> Elements<T> for $array {
            fn elements(&self) -> &[T] {
                $elements(self)
            }

            fn elements_mut(&mut self) -> &mut [T] {
                $elements_mut(self)
            }
        }

        impl<T: AnyBitPattern, A: CudaAlloc> IntoDevice for $array {}

        impl<T: AnyBitPattern, A: CudaAlloc> DeviceArray for $array {
            type Element = T;
            type Allocator = A;
        }
    };
}

device_array!(
    Vec<T, A>,
    |xs: &mut Self| extent(xs.as_mut_ptr(), xs.len(), xs.capacity()),
    Vec::as_slice,
    Vec::as_mut_slice
);
device_array!(
    Box<[T], A>,
    |xs: &mut Self| extent(xs.as_mut_ptr(), xs.len(), xs.len()),
    Box::as_ref,
    Box::as_mut
);
device_array!(
    Box<T, A>,
    |x: &mut Self| extent(&raw mut **x, 1, 1),
    slice::from_ref::<T>,
    slice::from_mut::<T>
);
