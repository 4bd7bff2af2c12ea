//! A mark for the work that has been queued on a buffer.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use blocking::Task;

use super::{IntoDevice, OnDevice};
use crate::{
    error::Result,
    sys::{driver, driver::stream::Event},
};

/// The end of the work that had been queued on a buffer when [`OnDevice::completion`] was called. Later work does
/// not delay it, and it borrows nothing.
///
/// It is a [`Future`] for any executor. While it is pending, a thread from a shared pool sleeps on it; the pool
/// has up to 500, and any more completions take their turns. Dropping it cancels nothing.
///
/// ```no_run
/// # use cuda_allocator::{OnDevice, PinnedAlloc, Result, collections::Vec};
/// async fn first(logits: &mut OnDevice<Vec<f32, PinnedAlloc>>) -> Result<f32> {
///     logits.completion()?.await?;
///     // This returns at once, whatever the stream has been given since.
///     Ok(logits.wait()?[0])
/// }
/// ```
#[derive(Debug)]
#[must_use = "it only marks the work; `wait` for it or await it"]
pub struct Completion {
    event: Arc<Event>,
    sleeper: Option<Task<Result<()>>>,
}

impl<C: IntoDevice> OnDevice<C> {
    /// Marks the work that has been queued on the buffer so far, on any stream, and on its home stream. Until the
    /// buffer's next use, `is_ready`, `wait` and `wait_mut` look only at this mark, and not at what the stream has
    /// been given since.
    ///
    /// # Errors
    /// [`Error::Capturing`](crate::Error::Capturing), or [`Error::Driver`](crate::Error::Driver).
    pub fn completion(&mut self) -> Result<Completion> {
        Ok(Completion { event: self.timeline_mut().complete("`completion`")?, sleeper: None })
    }
}

impl Completion {
    /// Whether the work is done. Does not block.
    ///
    /// # Errors
    /// [`Error::Driver`](crate::Error::Driver) if a kernel or a copy failed.
    pub fn is_ready(&self) -> Result<bool> {
        self.event.get().has_passed()
    }

    /// Sleeps until the work is done, and leaves the core to others.
    ///
    /// # Errors
    /// As for [`is_ready`](Self::is_ready).
    pub fn wait(&self) -> Result<()> {
        self.event.get().synchronize()
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.is_ready()? {
            return Poll::Ready(Ok(()));
        }
        let event = self.event.clone();
        let sleeper =
            self.sleeper.get_or_insert_with(|| blocking::unblock(move || event.get().synchronize()));
        Pin::new(sleeper).poll(context)
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if driver::is_inherited() {
            // Cancelling it would take the lock of threads that the child does not have.
            std::mem::forget(self.sleeper.take());
        }
    }
}

static_assertions::assert_impl_all!(Completion: Send, Sync, Unpin);
