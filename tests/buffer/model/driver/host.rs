//! Every access of the simulator to its caller's memory. It trusts the caller's pointers, as the driver does.

use std::{ffi::CStr, marker::PhantomData, ptr};

use super::{ELEMENT, Status};

/// A pointer that was an argument of a driver call.
pub struct Pointer<T>(usize, PhantomData<T>);

impl<T: Copy> Pointer<T> {
    pub fn new(address: usize) -> Self {
        Self(address, PhantomData)
    }

    pub fn get(&self) -> T {
        // SAFETY: the driver's API requires the pointer to be valid, and a buffer's elements are pinned while the
        // simulator has their address.
        unsafe { ptr::with_exposed_provenance::<T>(self.0).read() }
    }

    /// Null stands for a result that the caller does not want.
    pub fn set(&self, value: T) -> Status {
        if self.0 != 0 {
            // SAFETY: the pointer is valid as in `get`, and the API names it as one that the driver writes through.
            unsafe { ptr::with_exposed_provenance_mut::<T>(self.0).write(value) };
        }
        Ok(())
    }
}

pub fn read(start: usize, count: usize) -> Vec<u32> {
    (0..count).map(|index| Pointer::new(start + index * ELEMENT).get()).collect()
}

pub fn write(start: usize, values: &[u32]) {
    values.iter().enumerate().for_each(|(index, &it)| _ = Pointer::new(start + index * ELEMENT).set(it));
}

pub fn text(address: usize) -> String {
    // SAFETY: the driver's API requires a C string there.
    unsafe { CStr::from_ptr(ptr::with_exposed_provenance(address)) }.to_string_lossy().into_owned()
}

pub fn allocate(len: usize) -> usize {
    // SAFETY: `malloc` has no conditions.
    unsafe { libc::malloc(len) }.expose_provenance()
}

pub fn free(address: usize) {
    // SAFETY: `cuMemFreeHost` takes only what `cuMemHostAlloc` gave, and the simulator has just forgotten it.
    unsafe { libc::free(ptr::with_exposed_provenance_mut(address)) }
}
