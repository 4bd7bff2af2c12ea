//! Compares the buddy with a plain list of free intervals, under operations read from bytes.

use std::ops::Range;

use super::Buddy;

/// Sorted free intervals, no two of which touch.
#[derive(Default)]
struct Intervals(Vec<Range<usize>>);

impl Intervals {
    fn take(&mut self, units: &Range<usize>) {
        let remains =
            |run: &Range<usize>| [run.start..run.end.min(units.start), run.start.max(units.end)..run.end];
        self.0 = self.0.iter().flat_map(remains).filter(|run| !run.is_empty()).collect();
    }

    fn free(&mut self, units: Range<usize>) {
        self.take(&units);
        self.0.push(units);
        self.0.sort_by_key(|run| run.start);
        self.0.dedup_by(|next, kept| (kept.end == next.start).then(|| kept.end = next.end).is_some());
    }

    fn first_fit(&self, len: usize, align: usize) -> Option<usize> {
        let aligned = self.0.iter().map(|run| run.start.next_multiple_of(align)..run.end);
        aligned.into_iter().find(|run| run.len() >= len).map(|run| run.start)
    }

    fn run_start(&self, unit: usize) -> usize {
        self.0.iter().find(|run| run.start < unit && unit <= run.end).map_or(unit, |run| run.start)
    }

    fn run_end(&self, unit: usize) -> usize {
        self.0.iter().find(|run| run.contains(&unit)).map_or(unit, |run| run.end)
    }
}

/// Panics where the two disagree.
pub fn run(script: &[u8]) {
    let (mut buddy, mut model) = (Buddy::new(), Intervals::default());
    let mut units = 1;
    for &[operation, scale, a, b, c] in script.as_chunks().0 {
        // Lengths of every magnitude, and positions that often fall on a block's edge.
        let len = (1 + usize::from(a)) << (scale % 8) >> (scale / 8 % 8);
        let (len, align) = (len.max(1), 1 << (operation / 8 % 12));
        let start = ((usize::from(u16::from_le_bytes([b, c])) * units) >> 16) / align * align;
        let range = start..units.min(start + len);
        match operation % 8 {
            0 => {
                buddy.cover(units + len);
                buddy.free(units..units + len);
                model.free(units..units + len);
                units += len;
            }
            3 => {
                let count = usize::from(b % 8);
                let several = |start| start..start + len * count.min((model.run_end(start) - start) / len);
                let expected = model.first_fit(len, 1).map(several);
                assert_eq!(buddy.allocate_several(len, count), expected, "{count} times {len} units");
                expected.filter(|units| !units.is_empty()).inspect(|units| model.take(units));
            }
            1..=2 => {
                let align = if operation % 8 == 1 { align } else { 1 };
                let expected = model.first_fit(len, align);
                assert_eq!(buddy.allocate(len, align), expected, "{len} units aligned to {align}");
                expected.inspect(|&start| model.take(&(start..start + len)));
            }
            4 => {
                let is_free = model.run_end(start) >= start + len;
                assert_eq!(buddy.claim(start..start + len), is_free, "{len} units at {start}");
                is_free.then(|| model.take(&(start..start + len)));
            }
            _ => {
                let mut taken = Intervals(vec![range.clone()]);
                model.0.iter().for_each(|run| taken.take(run));
                taken.0.into_iter().for_each(|part| buddy.free(part));
                model.free(range);
            }
        }
        assert_eq!(buddy.free_runs().take(model.0.len() + 1).collect::<Vec<_>>(), model.0);
        assert_eq!(buddy.longest_run(), model.0.iter().map(Range::len).max().unwrap_or(0));
        assert_eq!(buddy.run_end(start + len), model.run_end(start + len));
        assert_eq!(buddy.run_start(start + len), model.run_start(start + len));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded::seeded(200))]

        #[test]
        fn the_buddy_agrees_with_a_list_of_intervals(script in vec(any::<u8>(), 0..500)) {
            run(&script);
        }
    }

    #[test]
    fn an_aligned_search_gives_up_on_runs_that_start_badly() {
        let (mut buddy, end) = (Buddy::new(), 32 * 100_000);
        buddy.cover(end + 64);
        (0..end).step_by(32).for_each(|start| buddy.free(start + 1..start + 17));
        assert_eq!(buddy.find(16, 16), None);
        buddy.free(end + 1..end + 32);
        assert_eq!(buddy.find(16, 16), Some(end + 16));
        buddy.free(320..321);
        assert_eq!(buddy.find(16, 16), Some(320));
    }

    #[test]
    fn a_request_spans_free_blocks_that_are_not_buddies() {
        let mut buddy = Buddy::new();
        buddy.cover(1024);
        buddy.free(0..1024);
        let starts: Vec<_> = (0..4).map(|_| buddy.allocate(300, 1)).collect();
        assert_eq!(starts, [Some(0), Some(300), Some(600), None]);
        starts.into_iter().flatten().for_each(|start| buddy.free(start..start + 300));
        assert_eq!(buddy.allocate(1024, 1024), Some(0));
    }
}
