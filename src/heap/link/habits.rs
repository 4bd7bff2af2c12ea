//! What a kernel's code says about how it will use its chunks. A wrong guess costs only speed.

use std::collections::HashSet;

use super::{call_graph::CallGraph, syntax::Function};

/// A *light* kernel is short, and has few ways to allocate. Its own code is one way, and each type of `Vec` that grows
/// is another.
const MOST_LIGHT_WAYS: usize = 2;
const MOST_LIGHT_INSTRUCTIONS: usize = 1000;
/// A thread's share of chunks costs about as much as this many requests to the heap.
const LIGHT_REQUESTS: usize = 16;

/// The arrays have an entry for each node of the call graph, and count what it calls too.
pub(super) struct Habits {
    /// The chains of functions that lead to an allocation.
    ways: Vec<usize>,
    /// On the path that has the most.
    instructions: Vec<usize>,
}

impl Habits {
    /// It leaves out the functions that only end the kernel.
    pub(super) fn of(functions: &[Function<'_>], graph: &CallGraph<'_>, is_fatal: &[bool]) -> Self {
        let edges = graph.edges.filtered(|_, to| !is_fatal[to]);
        let (mut ways, mut instructions) = (vec![0usize; graph.len()], vec![0; graph.len()]);
        for component in edges.components() {
            let callees: HashSet<_> = component.iter().flat_map(|&node| &edges.0[node]).collect();
            let own = usize::from(graph.heap_call(component[0]) == Some("thread_allocate"));
            let once = callees.iter().map(|&&callee| ways[callee]).fold(own, usize::saturating_add);
            let all = if once > 0 && edges.is_cycle(&component) { usize::MAX } else { once };
            let code: usize =
                component.iter().filter_map(|&node| functions.get(node)).map(|it| it.code.len()).sum();
            let longest = code + callees.iter().map(|&&callee| instructions[callee]).max().unwrap_or(0);
            component.iter().for_each(|&node| (ways[node], instructions[node]) = (all, longest));
        }
        Self { ways, instructions }
    }

    /// As in `thread_heap.cuh`.
    pub(super) fn light_requests(&self, kernel: usize) -> usize {
        let is_light =
            self.ways[kernel] <= MOST_LIGHT_WAYS && self.instructions[kernel] <= MOST_LIGHT_INSTRUCTIONS;
        if is_light { LIGHT_REQUESTS } else { 0 }
    }
}
