//! Times over a grid of workloads, and the cells that are much slower than a neighbour. The tests use this too.

use std::collections::{BTreeMap, BTreeSet};

/// A point on an axis.
struct Point {
    label: String,
    /// A cell may be slower than its neighbour by as much as it has more work.
    work: f64,
    /// An earlier point on the axis.
    neighbour: Option<usize>,
}

pub struct Axis(Vec<Point>);

impl Axis {
    /// Each point is a neighbour of the one before it, and has its own amount of work.
    pub fn ordered(points: impl IntoIterator<Item = (String, f64)>) -> Self {
        let numbered = points.into_iter().enumerate();
        Self(
            numbered.map(|(at, (label, work))| Point { label, work, neighbour: at.checked_sub(1) }).collect(),
        )
    }

    /// Adds another way to do the work of the point at `of`.
    pub fn with_variant(mut self, label: String, of: usize) -> Self {
        self.0.push(Point { label, work: self.0[of].work, neighbour: Some(of) });
        self
    }

    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|point| point.label.as_str())
    }
}

/// A point's index on each axis.
pub type Cell<const AXES: usize> = [usize; AXES];

#[derive(Debug, PartialEq)]
pub struct SlowCell<const AXES: usize> {
    pub cell: Cell<AXES>,
    pub neighbour: Cell<AXES>,
    /// How many times as slow as the neighbour it is, beyond what more work explains.
    pub factor: f64,
}

pub struct Grid<const AXES: usize> {
    pub axes: [Axis; AXES],
    /// A cell that was not measured is absent.
    pub times: BTreeMap<Cell<AXES>, f64>,
}

impl<const AXES: usize> Grid<AXES> {
    pub fn new(axes: [Axis; AXES]) -> Self {
        Self { axes, times: BTreeMap::new() }
    }

    pub fn label(&self, cell: Cell<AXES>) -> String {
        Vec::from_iter(self.axes.iter().zip(cell).map(|(axis, at)| axis.0[at].label.as_str())).join(", ")
    }

    /// The cells that are over `limit` times as slow as a neighbour, worst first, each with the fastest such neighbour.
    pub fn slower_than(&self, limit: f64) -> Vec<SlowCell<AXES>> {
        let pairs =
            self.times.keys().flat_map(|&cell| self.earlier_neighbours(cell).map(move |it| (cell, it)));
        let both_ways = pairs.flat_map(|(one, other)| [self.compare(one, other), self.compare(other, one)]);
        let mut slow = Vec::from_iter(both_ways.filter(|slow| slow.factor > limit));
        slow.sort_by(|a, b| b.factor.total_cmp(&a.factor));
        let mut listed = BTreeSet::new();
        slow.retain(|slow| listed.insert(slow.cell));
        slow
    }

    fn earlier_neighbours(&self, cell: Cell<AXES>) -> impl Iterator<Item = Cell<AXES>> {
        self.axes.iter().enumerate().filter_map(move |(along, axis)| {
            let mut neighbour = cell;
            neighbour[along] = axis.0[cell[along]].neighbour?;
            self.times.contains_key(&neighbour).then_some(neighbour)
        })
    }

    fn compare(&self, cell: Cell<AXES>, neighbour: Cell<AXES>) -> SlowCell<AXES> {
        let allowed = self.times[&neighbour] * (self.work(cell) / self.work(neighbour)).max(1.0);
        SlowCell { cell, neighbour, factor: self.times[&cell] / allowed }
    }

    fn work(&self, cell: Cell<AXES>) -> f64 {
        self.axes.iter().zip(cell).map(|(axis, at)| axis.0[at].work).product()
    }
}
