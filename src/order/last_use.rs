//! The fence that a dropped buffer leaves behind.

use std::sync::OnceLock;

use super::{Fence, Timeline};
use crate::{
    driver::stream::Event,
    error::{Error, Result},
};

/// The end of every use of a dropped buffer.
#[derive(Debug)]
pub(crate) struct LastUse {
    ends: Vec<End>,
}

#[derive(Debug)]
enum End {
    Marked {
        event: Event,
        reuse_id: Option<u64>,
    },
    /// No event could be recorded at the drop, as during a capture. A later one is as safe.
    Unmarked {
        timeline: Timeline,
        event: OnceLock<Event>,
    },
}

impl End {
    fn event(&self) -> Result<&Event> {
        match self {
            Self::Marked { event, .. } => Ok(event),
            Self::Unmarked { event, timeline } => match event.get() {
                Some(event) => Ok(event),
                None => timeline.end("reusing a dropped buffer").map(|end| event.get_or_init(|| end)),
            },
        }
    }
}

impl LastUse {
    /// Does not wait for the GPU.
    pub(crate) fn new(timelines: impl Iterator<Item = Timeline>) -> Self {
        let end = |timeline: Timeline| match timeline.end("a drop") {
            Ok(event) => End::Marked { event, reuse_id: timeline.reuse_id() },
            Err(_) => End::Unmarked { timeline, event: OnceLock::new() },
        };
        Self { ends: timelines.map(end).collect() }
    }
}

impl Fence for LastUse {
    fn has_passed(&self) -> Result<bool> {
        self.ends.iter().try_fold(true, |passed, end| match end.event() {
            Err(Error::Capturing { .. }) => Ok(false),
            event => Ok(passed && event?.get().has_passed()?),
        })
    }

    fn wait(&self) -> Result<()> {
        self.ends.iter().try_for_each(|end| end.event()?.get().synchronize())
    }

    fn stream(&self) -> Option<u64> {
        match self.ends[..] {
            [End::Marked { reuse_id, .. }] => reuse_id,
            _ => None,
        }
    }
}
