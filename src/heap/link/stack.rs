//! Works out the stack that each kernel needs beyond what the driver gives it.
//!
//! The driver counts the frames of plain calls, and takes that memory at a kernel's first launch. It leaves out every
//! function that may recurse or whose address is taken, and all that those call. Such *uncounted* functions get only
//! what the kernel leaves of the context's limit, and each KiB of that is reserved for every thread that can be resident.
//!
//! Nearly every Rust kernel can panic, and formatting the message takes uncounted calls. A kernel that makes no others
//! should not raise the limit. It gets *room* in its own frame instead, to which a thread moves its stack as it panics.

use super::{call_graph::CallGraph, digraph::Digraph, merge::Calls, syntax::Function};

/// How deep a recursion is provided for, if the memory allows. Sorting takes about a level for each doubling.
const LEVELS: usize = 32;
/// Formatting has cycles through pointers that seldom run, so such cycles get fewer.
const LEVELS_BY_POINTER: usize = 16;
/// A path round a cycle is taken to hold this many of its largest frames once, and to repeat smaller ones.
const LARGE_FRAMES: usize = 8;

const REPORT_BYTES: usize = 64;
/// What a function saves of its caller's registers is known only to the driver. It grows with the code, up to about this.
const MOST_SAVED_BYTES: usize = 320;

/// The estimates are roughest for a few small frames. With this much, most kernels stay under the default limit of 1 KiB.
pub(super) const LEAST_RESERVE: usize = 768;

/// Bytes of uncounted frames, on the deepest path from some function.
#[derive(Clone, Copy, Default)]
struct Need {
    /// With no recursion.
    once: usize,
    recursion: usize,
    /// The most that the stack grows between two watches, or 0 if nothing watches it.
    margin: usize,
}

/// The arrays have an entry for each node of the call graph.
pub(super) struct Stacks {
    needs: Vec<Need>,
    /// The same without the calls through pointers, whose targets are only guessed.
    sure_needs: Vec<Need>,
    /// Whether it must watch how deep the stack is.
    pub(super) recurses: Vec<bool>,
    /// Whether it can only end in a report.
    pub(super) is_fatal: Vec<bool>,
    moves_stack: Vec<bool>,
    /// For a kernel, the bytes of its room.
    pub(super) rooms: Vec<usize>,
}

impl Stacks {
    pub(super) fn of(functions: &[Function<'_>], graph: &CallGraph<'_>, calls: Calls) -> Self {
        let recurses = graph.edges.on_cycles();
        let is_fatal = fatal(functions, graph);
        // The driver may count a panic's functions, but the room must hold them if it does not.
        let mut is_uncounted =
            graph.edges.reached_from(|node| recurses[node] || graph.is_address_taken[node] || is_fatal[node]);
        // The heap's calls share their helpers.
        let allocates = |node: usize| graph.heap_call(node).is_some_and(|name| !name.contains("report"));
        if (0..graph.len()).any(|node| allocates(node) && is_uncounted[node]) {
            (0..graph.len()).filter(|&node| allocates(node)).for_each(|node| is_uncounted[node] = true);
        }
        let calls_itself = graph.edges.filtered(|_, to| !graph.is_pointer(to)).on_cycles();
        let frames: Vec<_> = (0..graph.len())
            .map(|node| match functions.get(node) {
                _ if !is_uncounted[node] || graph.is_pointer(node) => 0,
                Some(function) => frame_bytes(function, calls_itself[node]),
                None if allocates(node) => calls.stack_bytes,
                None => REPORT_BYTES,
            })
            .collect();

        let is_kernel = |node: usize| functions.get(node).is_some_and(|function| function.heading.is_kernel);
        let working = graph.edges.filtered(|_, to| !is_fatal[to]);
        let works_uncounted = working.leading_to(|node| frames[node] > 0);
        let moves_stack = working.reached_from(|node| is_kernel(node) && !works_uncounted[node]);
        let moves = |from: usize, to: usize| moves_stack[from] && is_fatal[to];
        let steps = needs_between_watches(graph, &frames, &recurses);
        let unmoved = graph.edges.filtered(|from, to| !moves(from, to));
        let [needs, sure_needs] = [&unmoved, &unmoved.filtered(|_, to| !graph.is_pointer(to))]
            .map(|edges| needs(graph, edges, &frames, &steps, &is_fatal));
        let mut rooms = vec![0; graph.len()];
        for component in working.components() {
            let room_for = |from: usize, to: usize| match needs[to] {
                Need { once, margin, .. } if moves(from, to) => (once + margin).next_multiple_of(16),
                _ => rooms[to],
            };
            let calls =
                component.iter().flat_map(|&from| graph.edges.0[from].iter().map(move |&to| (from, to)));
            let room = calls.map(|(from, to)| room_for(from, to)).max().unwrap_or(0);
            component.iter().for_each(|&node| rooms[node] = room);
        }
        Self { needs, sure_needs, recurses, is_fatal, moves_stack, rooms }
    }

    /// The bytes that the context's limit must leave a kernel beyond its own frame.
    pub(super) fn reserve(&self, kernel: usize, most_for_recursion: usize) -> usize {
        let Need { once, recursion, margin } = self.needs[kernel];
        if once == 0 {
            return 0;
        }
        // A function with a huge frame may be there only because its address is taken.
        let most =
            (2 * most_for_recursion).max(16 << 10).max(self.sure_needs[kernel].once.next_multiple_of(16));
        (once + recursion.min(most_for_recursion) + margin).next_multiple_of(16).clamp(LEAST_RESERVE, most)
    }

    /// How deep a kernel's stack may get within that before it is low.
    pub(super) fn safe_depth(&self, kernel: usize, reserve: usize) -> usize {
        reserve.saturating_sub(self.needs[kernel].margin)
    }

    /// If the stack moves to the kernel's room before this call, how deep it may get there before it is low.
    pub(super) fn depth_after_move(&self, caller: usize, callee: usize) -> Option<usize> {
        (self.moves_stack[caller] && self.is_fatal[callee]).then_some(self.needs[callee].once)
    }
}

fn frame_bytes(function: &Function<'_>, calls_itself: bool) -> usize {
    let arrays: usize =
        function.code.iter().filter_map(|it| it.bytes_declared_in(".local")).fold(0, usize::saturating_add);
    let passed = function.code.iter().filter_map(|it| it.bytes_declared_in(".param")).max().unwrap_or(0);
    // All that a recursive function keeps across its call is saved.
    let saved = 32 + if calls_itself { 2 * function.code.len() } else { function.code.len() / 2 };
    arrays.saturating_add(passed).min(1 << 20) + saved.min(MOST_SAVED_BYTES)
}

/// The functions that can only trap, and lead to the report of a panic or of a full heap through their like.
fn fatal(functions: &[Function<'_>], graph: &CallGraph<'_>) -> Vec<bool> {
    let only_traps: Vec<_> = (0..graph.len())
        .map(|node| match functions.get(node) {
            Some(function) => {
                !function.heading.is_kernel && !function.has("ret") && graph.ends[node].is_empty()
            }
            None => graph.heap_call(node) == Some("report_exhaustion"),
        })
        .collect();
    let reports = |node: usize| graph.heap_call(node).is_some_and(|name| name.contains("report"));
    let leads_there = graph.edges.filtered(|from, _| only_traps[from]).leading_to(reports);
    (0..graph.len()).map(|node| only_traps[node] && leads_there[node]).collect()
}

fn needs(
    graph: &CallGraph<'_>,
    edges: &Digraph,
    frames: &[usize],
    steps: &[usize],
    is_fatal: &[bool],
) -> Vec<Need> {
    // A lap of a cycle of plain calls is taken to hold its two largest frames.
    let direct = edges.filtered(|_, to| !graph.is_pointer(to) && !is_fatal[to]);
    let mut laps = vec![0; frames.len()];
    for cycle in direct.components().iter().filter(|it| direct.is_cycle(it)) {
        laps[cycle[0]] = largest_first(cycle, frames).iter().take(2).sum();
    }

    let mut needs = vec![Need::default(); frames.len()];
    for component in edges.components() {
        let below = || component.iter().flat_map(|&node| &edges.0[node]).map(|&callee| needs[callee]);
        let sizes = largest_first(&component, frames);
        let by_pointer = component.len() > 1 && component.iter().any(|&node| graph.is_pointer(node));
        let typical = if by_pointer { LEVELS_BY_POINTER * sizes[sizes.len() / 2] } else { 0 };
        let recursion = component.iter().map(|&node| LEVELS * laps[node]).fold(typical, usize::max);
        // A frame beyond its estimate must not reach the end of the stack unseen.
        let callees =
            component.iter().filter(|_| edges.is_cycle(&component)).flat_map(|&node| &edges.0[node]);
        let margins = callees.map(|&callee| steps[callee] + REPORT_BYTES + MOST_SAVED_BYTES);
        let need = Need {
            margin: margins.chain(below().map(|it| it.margin)).max().unwrap_or(0),
            once: sizes.iter().take(LARGE_FRAMES).sum::<usize>()
                + below().map(|it| it.once).max().unwrap_or(0),
            // One recursion seldom runs at the bottom of another.
            recursion: below().map(|it| it.recursion).fold(recursion, usize::max),
        };
        component.iter().for_each(|&node| needs[node] = need);
    }
    needs
}

/// For each node, the most that the stack grows from its call until a function has looked at it.
fn needs_between_watches(graph: &CallGraph<'_>, frames: &[usize], recurses: &[bool]) -> Vec<usize> {
    let unwatched = graph.edges.filtered(|from, _| !recurses[from] || graph.is_pointer(from));
    let mut steps = vec![0; frames.len()];
    for node in unwatched.components().concat() {
        steps[node] = frames[node] + unwatched.0[node].iter().map(|&callee| steps[callee]).max().unwrap_or(0);
    }
    steps
}

/// It has at least one element.
fn largest_first(nodes: &[usize], frames: &[usize]) -> Vec<usize> {
    let mut sizes: Vec<_> = nodes.iter().map(|&node| frames[node]).collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    sizes
}
