//! How much of a kernel fits on a multiprocessor.

use cudarc::driver::{CudaFunction, sys};

use crate::{
    driver::{Context, call},
    error::Result,
};

/// The largest block that the kernel's registers and launch bounds allow.
pub(crate) fn max_threads_per_block(context: &Context, kernel: &CudaFunction) -> Result<u32> {
    attribute(context, kernel, sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
}

/// How many blocks run side by side on one multiprocessor: none if a block asks for too much.
pub(crate) fn resident_blocks_per_multiprocessor(
    context: &Context,
    kernel: &CudaFunction,
    threads: u32,
    shared_bytes: u32,
) -> Result<u32> {
    let _entered = context.enter()?;
    let (mut blocks, kernel) = (0, kernel.cu_function());
    // SAFETY: the kernel is loaded, and the out-pointer is to a local.
    unsafe {
        call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &mut blocks,
            kernel,
            threads as i32,
            shared_bytes as usize
        ))
    }?;
    Ok(blocks as u32)
}

/// The most dynamic shared memory that a launch of the kernel may ask for.
pub(crate) fn max_shared_bytes(context: &Context, kernel: &CudaFunction) -> Result<u32> {
    attribute(context, kernel, sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
}

fn attribute(context: &Context, kernel: &CudaFunction, attribute: sys::CUfunction_attribute) -> Result<u32> {
    let _entered = context.enter()?;
    let mut value = 0;
    // SAFETY: the kernel is loaded, and the out-pointer is to a local.
    unsafe { call!(cuFuncGetAttribute(&mut value, attribute, kernel.cu_function())) }?;
    Ok(value as u32)
}
