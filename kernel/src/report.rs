//! Ends a kernel that cannot go on. A trap loses the context and all its memory, so the cause goes to the host
//! first.

use core::alloc::Layout;

unsafe extern "C" {
    #[link_name = "__cuda_allocator_report_exhaustion"]
    safe fn report_exhaustion(bytes: usize) -> !;
}

#[alloc_error_handler]
fn on_exhaustion(layout: Layout) -> ! {
    report_exhaustion(layout.size())
}

#[cfg(feature = "panic-handler")]
mod panics {
    use core::{
        fmt::{self, Write},
        panic::PanicInfo,
        slice,
    };

    /// As in `calls.cu`.
    const MESSAGE_BYTES: usize = 256;

    unsafe extern "C" {
        /// Returns in one thread only, with the room for the message. The others trap.
        #[link_name = "__cuda_allocator_begin_panic_report"]
        fn begin_panic_report(file: *const u8, file_len: usize, line: u32, column: u32) -> *mut u8;
        #[link_name = "__cuda_allocator_end_report"]
        safe fn end_report() -> !;
    }

    /// The room that a message has left. Writing fails once there is none, which ends the formatting.
    struct Room<'a>(slice::IterMut<'a, u8>);

    impl Write for Room<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.bytes().try_for_each(|byte| self.0.next().map(|place| *place = byte).ok_or(fmt::Error))
        }
    }

    /// `link` finds it by its call of `begin_panic_report`, and gives the formatting a stack.
    #[inline(never)]
    #[panic_handler]
    fn on_panic(info: &PanicInfo<'_>) -> ! {
        let (file, line, column) =
            info.location().map_or(("", 0, 0), |at| (at.file(), at.line(), at.column()));
        // SAFETY: the file comes with its length. The room has that many bytes, and is given to one thread.
        let room = unsafe {
            slice::from_raw_parts_mut(
                begin_panic_report(file.as_ptr(), file.len(), line, column),
                MESSAGE_BYTES,
            )
        };
        let _ = write!(Room(room.iter_mut()), "{}", info.message());
        end_report()
    }
}
