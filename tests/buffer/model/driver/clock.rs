//! Vector clocks over streams.

use std::{collections::BTreeMap, fmt};

/// What `cuStreamGetId` gives. Unlike a handle, it is never reused.
pub type StreamId = usize;

/// A piece of queued work. Each stream numbers its work from 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    pub stream: StreamId,
    pub number: u64,
}

/// A set of work: on each stream, everything up to some number.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<StreamId, u64>);

impl Clock {
    pub fn get(&self, stream: StreamId) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }

    pub fn covers(&self, point: Point) -> bool {
        self.get(point.stream) >= point.number
    }

    /// The last work of each stream.
    pub fn points(&self) -> impl Iterator<Item = Point> {
        self.0.iter().map(|(&stream, &number)| Point { stream, number })
    }

    pub fn join(&mut self, other: &Self) {
        self.extend(other.points());
    }

    pub fn joined(mut self, other: &Self) -> Self {
        self.join(other);
        self
    }
}

impl Extend<Point> for Clock {
    fn extend<I: IntoIterator<Item = Point>>(&mut self, points: I) {
        for Point { stream, number } in points {
            let latest = self.0.entry(stream).or_default();
            *latest = number.max(*latest);
        }
    }
}

impl FromIterator<Point> for Clock {
    fn from_iter<I: IntoIterator<Item = Point>>(points: I) -> Self {
        let mut clock = Self::default();
        clock.extend(points);
        clock
    }
}

impl fmt::Debug for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s{}#{}", self.stream, self.number)
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.points()).finish()
    }
}
