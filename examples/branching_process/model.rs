//! The population model on the CPU, step for step as in `lineage.cu`.

use cuda_allocator::bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Outcome {
    pub survivors: u32,
    pub checksum: u32,
    /// How many lists were made, and how often one had to grow.
    pub lists: u32,
    pub growths: u32,
}

const LITTERS: [u32; 8] = [0, 0, 0, 1, 1, 2, 2, 3];

fn next_random(state: &mut u32) -> u32 {
    *state = state.wrapping_add(0x9e37_79b9);
    let x = (*state ^ *state >> 16).wrapping_mul(0x7feb_352d);
    let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

pub fn simulate(lineage: u32, generations: u32) -> Outcome {
    let random = &mut lineage.wrapping_mul(0x2545_f491);
    let mut outcome = Outcome { lists: 1, ..Outcome::default() };
    // The kernel's linked list is a stack, whose top is the last colony here.
    let mut colonies = vec![vec![next_random(random), next_random(random)]];
    for _ in 0..generations {
        let mut later = Vec::new();
        for colony in colonies.iter().rev() {
            let mut children = Vec::new();
            for parent in colony {
                for _ in 0..LITTERS[next_random(random) as usize % 8] {
                    let mutation = next_random(random);
                    let child = parent ^ mutation >> 8;
                    if mutation.is_multiple_of(8) { later.push(vec![child]) } else { children.push(child) }
                }
            }
            later.extend((!children.is_empty()).then_some(children));
        }
        outcome.lists += later.len() as u32;
        outcome.growths +=
            later.iter().map(|colony| colony.len().div_ceil(2).next_power_of_two().ilog2()).sum::<u32>();
        colonies = later;
    }
    for &member in colonies.iter().rev().flatten() {
        outcome.survivors += 1;
        outcome.checksum = outcome.checksum.wrapping_mul(31).wrapping_add(member);
    }
    outcome
}
