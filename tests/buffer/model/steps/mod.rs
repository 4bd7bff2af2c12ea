//! The random steps. Each makes a call or a few, and tells the contract what they may do.

mod arrays;
mod graphs;
mod growth;
mod making;
mod pages;
mod surroundings;
mod transfers;
mod uses;
mod weights;

use fastrand::Rng;

use super::{contract::Outcome, world::World};

type Step = fn(&mut World<'_>) -> Outcome;

/// Each with its weight outside a capture, and inside one.
const STEPS: &[(Step, u32, u32)] = &[
    (making::make, 12, 10),
    (making::try_clone, 2, 2),
    (making::from_slice, 2, 0),
    (making::into_device, 2, 0),
    (making::drop_any, 6, 4),
    (making::temporary, 4, 4),
    (uses::launch, 24, 10),
    (weights::read, 8, 3),
    (uses::copy, 6, 3),
    (uses::copy_with_pinned, 2, 1),
    (uses::memset, 2, 1),
    (uses::copy_within, 1, 1),
    (uses::split, 2, 1),
    (uses::move_to, 3, 1),
    (transfers::upload, 3, 0),
    (transfers::download, 2, 0),
    (transfers::wait, 2, 0),
    (transfers::into_host, 1, 0),
    (transfers::completion, 2, 0),
    (transfers::look_at_completion, 2, 0),
    (transfers::is_ready, 2, 0),
    (growth::with_max_len, 1, 0),
    (growth::resize, 4, 0),
    (growth::shrink_to_fit, 1, 0),
    (arrays::split_across, 1, 0),
    (arrays::share, 1, 0),
    (pages::in_a_table, 2, 0),
    (graphs::capture, 3, 0),
    (graphs::launch, 8, 0),
    (graphs::drop_any, 1, 0),
    (surroundings::replace_stream, 3, 0),
    (surroundings::unrelated_kernel, 6, 0),
    (surroundings::progress, 12, 0),
    (surroundings::look_at_pools, 2, 1),
];

impl World<'_> {
    pub fn step(&mut self, seed: u64) -> Outcome {
        self.rng = Rng::with_seed(seed);
        let is_capturing = self.contract.capture.is_some();
        let weight = |&(_, outside, inside): &(Step, u32, u32)| if is_capturing { inside } else { outside };
        let mut rest = self.rng.u32(..STEPS.iter().map(weight).sum::<u32>());
        let is_chosen = |step: &&_| rest.checked_sub(weight(step)).inspect(|&less| rest = less).is_none();
        STEPS.iter().find(is_chosen).unwrap().0(self)
    }

    /// Reads every buffer back, and drops everything but the allocators and streams.
    pub fn clear(&mut self) -> Outcome {
        (0..self.graphs.len()).for_each(|slot| graphs::drop_slot(self, slot));
        for slot in 0..self.buffers.len() {
            if let Some(live) = &self.buffers[slot] {
                transfers::read_back(self, slot, 0..live.buffer.len())?;
            }
            making::drop_slot(self, slot);
        }
        self.marked = Default::default();
        self.weights.take().into_iter().for_each(|weights| making::drop_live(self, weights));
        Ok(())
    }
}
