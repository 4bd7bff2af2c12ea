//! Captures of work that uses only this crate's buffers.

use std::{sync::Arc, thread};

use cuda_allocator::{
    Graph, Result,
    cudarc::driver::{CudaStream, sys},
};

pub fn capture<T>(stream: &Arc<CudaStream>, work: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
    // SAFETY: the work uses only this crate's buffers.
    unsafe { Graph::capture(stream, work) }
}

/// The graph of work that cannot fail.
pub fn graph_of(stream: &Arc<CudaStream>, work: impl FnOnce()) -> Graph {
    let work = || {
        work();
        Ok(())
    };
    capture(stream, work).unwrap().0
}

pub fn on_another_thread<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(action).join().unwrap())
}

pub fn is_capturing(stream: &CudaStream) -> bool {
    stream.capture_status().unwrap() != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
}
