//! Notices that code outside this crate may be capturing a graph.
//!
//! CUDA has no call that tells whether any stream of a context captures, short of those that end the capture. But it
//! numbers graphs in order, a capture makes one as it begins, and a graph's printed form shows its number. So a gap
//! between the numbers of two empty graphs means that someone else has made one in between.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::Context;

/// How long a capture is taken to last at most, from when it is noticed.
const LONGEST_CAPTURE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct ForeignGraphs {
    printer: Option<Printer>,
    /// The greatest number that is accounted for. The driver counts from 1.
    latest_number: u64,
    noticed: Option<Instant>,
}

impl ForeignGraphs {
    /// `None` if the driver's numbers cannot be read.
    pub(super) fn may_be_capturing(&mut self, context: &Context) -> Option<bool> {
        if self.printer.is_none() {
            self.printer = Printer::new();
        }
        let number = self.printer.as_ref()?.number_of_a_new_graph(context)?;
        if number > mem::replace(&mut self.latest_number, number) + 1 {
            self.noticed = Some(Instant::now());
        }
        Some(self.noticed.is_some_and(|noticed| noticed.elapsed() < LONGEST_CAPTURE))
    }

    /// Notes that this crate has made so many graphs.
    pub(super) fn count_own(&mut self, graphs: u64) {
        self.latest_number += graphs;
    }
}

/// A file in RAM, since the driver prints a graph only to a path.
#[cfg(target_os = "linux")]
struct Printer {
    file: std::fs::File,
    path: std::ffi::CString,
}

#[cfg(target_os = "linux")]
impl Printer {
    fn new() -> Option<Self> {
        use std::os::fd::AsRawFd;
        let file = rustix::fs::memfd_create(c"cuda-allocator", rustix::fs::MemfdFlags::CLOEXEC).ok()?;
        let path = std::ffi::CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        Some(Self { file: file.into(), path })
    }

    fn number_of_a_new_graph(&self, context: &Context) -> Option<u64> {
        use std::os::unix::fs::FileExt;

        use super::call;
        let (_entered, mut graph, mut text) = (context.enter().ok()?, std::ptr::null_mut(), [0; 64]);
        // SAFETY: the out-pointer is to a local, the path is a C string, and the graph is ours to destroy.
        unsafe {
            call!(cuGraphCreate(&mut graph, 0)).ok()?;
            let printed = call!(cuGraphDebugDotPrint(graph, self.path.as_ptr(), 0));
            call!(cuGraphDestroy(graph)).and(printed).ok()?;
        }
        let len = self.file.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..len]).ok()?.split_once("cluster_")?.1.split_once(' ')?.0.parse().ok()
    }
}

#[cfg(not(target_os = "linux"))]
enum Printer {}

#[cfg(not(target_os = "linux"))]
impl Printer {
    fn new() -> Option<Self> {
        None
    }

    fn number_of_a_new_graph(&self, _: &Context) -> Option<u64> {
        match *self {}
    }
}
