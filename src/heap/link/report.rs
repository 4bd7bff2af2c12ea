//! Why a Rust kernel trapped. A trap loses the context and its memory, so the kernel writes this to the host's.

use bytemuck::{Pod, Zeroable};

use crate::{
    driver::{Context, PinnedBuffer, memory::pinned_device_address},
    error::{Error, Result},
};

const EXHAUSTION: u32 = 1;
const PANIC: u32 = 2;

/// As in `calls.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Report {
    bytes: u64,
    cause: u32,
    line: u32,
    column: u32,
    unused: u32,
    message: [u8; 256],
    file: [u8; 256],
}

static_assertions::const_assert_eq!(size_of::<Report>(), 536);

impl Report {
    fn error(&self) -> Option<Error> {
        let text = |padded: &[u8]| String::from_utf8_lossy(padded).trim_end_matches('\0').to_owned();
        match self.cause {
            EXHAUSTION => Some(Error::KernelOutOfMemory { requested: self.bytes }),
            PANIC => Some(Error::KernelPanicked {
                location: format!("{}:{}:{}", text(&self.file), self.line, self.column),
                message: text(&self.message),
            }),
            _ => None,
        }
    }
}

/// Room for one report, which the GPU can write.
#[derive(Debug)]
pub(super) struct Mailbox {
    buffer: PinnedBuffer,
    device_address: u64,
}

impl Mailbox {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let buffer = PinnedBuffer::new(context, size_of::<Report>())?;
        // SAFETY: the buffer has that many bytes, and no kernel knows of it yet.
        unsafe { buffer.as_ptr().write_bytes(0, size_of::<Report>()) };
        Ok(Self { device_address: pinned_device_address(context, buffer.as_ptr().addr())?, buffer })
    }

    pub(super) fn device_address(&self) -> u64 {
        self.device_address
    }

    pub(super) fn error(&self) -> Option<Error> {
        // SAFETY: pinned memory is aligned for any type, and any bytes are a report. The read is volatile
        // because a device writes them.
        unsafe { self.buffer.as_ptr().cast::<Report>().read_volatile() }.error()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_becomes_an_error_whatever_its_bytes() {
        let mut report = Report { bytes: 96, line: 12, column: 5, ..Report::zeroed() };
        report.file[..6].copy_from_slice(b"lib.rs");
        let text = |cause, report| Report { cause, ..report }.error().map(|error| error.to_string());
        assert_eq!((text(0, report), text(9, report)), (None, None));
        assert!(text(EXHAUSTION, report).unwrap().contains("96 bytes"));
        report.message = [0xff; 256];
        report.message[..4].copy_from_slice(b"oops");
        assert!(text(PANIC, report).unwrap().contains("lib.rs:12:5 (oops\u{fffd}"));
    }
}
