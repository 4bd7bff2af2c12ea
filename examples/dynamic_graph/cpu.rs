//! The stream of edges, and what the CPU makes of it.

use std::collections::VecDeque;

pub const VERTICES: usize = 1_000_000;
pub const UNREACHED: u32 = u32::MAX;

/// An endless stream in which a few vertices are the source of many edges.
pub fn edges() -> impl Iterator<Item = [u32; 2]> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(move || {
        [random.f64().powi(3), random.f64()].map(|share| (share * VERTICES as f64) as u32)
    })
}

pub fn depths_from(source: u32, neighbours: &[Vec<u32>]) -> Vec<u32> {
    let (mut depths, mut queue) = (vec![UNREACHED; VERTICES], VecDeque::from([source]));
    depths[source as usize] = 0;
    while let Some(from) = queue.pop_front() {
        for &to in &neighbours[from as usize] {
            if depths[to as usize] == UNREACHED {
                depths[to as usize] = depths[from as usize] + 1;
                queue.push_back(to);
            }
        }
    }
    depths
}
