//! Works out the stack that each kernel needs beyond what the driver gives it.
//!
//! The driver counts the frames of plain calls, and takes that memory at a kernel's first launch. It leaves out every
//! function that may recurse or whose address is taken, and all that those call. Such *uncounted* functions get only
//! what the kernel leaves of the context's limit, and each KiB of that is reserved for every thread that can be resident.
//!
//! Nearly every Rust kernel can panic, and formatting the message takes uncounted calls. A kernel that makes no others
//! should not raise the limit. It gets *room* in its own frame instead, to which a thread moves its stack as it panics.

use super::{call_graph::CallGraph, digraph::Digraph, syntax::Function};

/// How deep a recursion is provided for, if the memory allows. Sorting takes about a level for each doubling.
const LEVELS: usize = 32;
/// Formatting has cycles through pointers that seldom run, so such cycles get fewer.
const LEVELS_BY_POINTER: usize = 16;
/// A path round a cycle is taken to hold this many of its largest frames once, and to repeat smaller ones.
const LARGE_FRAMES: usize = 8;

/// What the heap's calls take together where they are uncounted.
const HEAP_CALL_BYTES: usize = 640;
const REPORT_BYTES: usize = 64;
/// What a function saves of its caller's registers is known only to the driver. It grows with the code, up to about this.
const MOST_SAVED_BYTES: usize = 320;

/// The estimates are roughest for a few small frames. With this much, most kernels stay under the default limit of 1 KiB.
const LEAST_RESERVE: usize = 768;

/// Bytes of uncounted frames, on the deepest path from some function.
#[derive(Clone, Copy, Default)]
struct Need {
    /// With no recursion.
    once: usize,
    recursion: usize,
}

/// The arrays have an entry for each node of the call graph.
pub(super) struct Stacks {
    needs: Vec<Need>,
    /// Whether it must watch how deep the stack is.
    pub(super) recurses: Vec<bool>,
    /// Whether it can only end in the report of a panic.
    is_fatal: Vec<bool>,
    moves_stack: Vec<bool>,
    pub(super) has_room: Vec<bool>,
    pub(super) room_bytes: usize,
    /// How far the stack can grow after one watch before the next.
    pub(super) margin: usize,
    pub(super) room_margin: usize,
}

impl Stacks {
    pub(super) fn of(functions: &[Function<'_>], graph: &CallGraph<'_>) -> Self {
        let recurses = graph.edges.on_cycles();
        let mut is_uncounted =
            graph.edges.reached_from(|node| recurses[node] || graph.is_address_taken[node]);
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
                None if allocates(node) => HEAP_CALL_BYTES,
                None => REPORT_BYTES,
            })
            .collect();

        let is_fatal = fatal(functions, graph);
        let is_kernel = |node: usize| functions.get(node).is_some_and(|function| function.heading.is_kernel);
        let working = graph.edges.filtered(|_, to| !is_fatal[to]);
        let works_uncounted = working.leading_to(|node| frames[node] > 0);
        let can_panic = graph.edges.leading_to(|node| is_fatal[node]);
        let is_plain = working.reached_from(|node| is_kernel(node) && !works_uncounted[node]);
        let moves_stack: Vec<_> = (0..graph.len()).map(|node| is_plain[node] && can_panic[node]).collect();
        let moves = |from: usize, to: usize| moves_stack[from] && is_fatal[to];
        let has_room = working.leading_to(|from| graph.edges.0[from].iter().any(|&to| moves(from, to)));

        let needs = needs(graph, &graph.edges.filtered(|from, to| !moves(from, to)), &frames, &is_fatal);
        let steps = needs_between_watches(graph, &frames, &recurses);
        let most = |bytes: &dyn Fn(usize) -> usize, among: &[bool]| {
            (0..graph.len()).filter(|&node| among[node]).map(bytes).max().unwrap_or(0).next_multiple_of(16)
        };
        let in_panics = graph.edges.reached_from(|node| is_fatal[node]);
        let room_margin = most(&|node| steps[node] + REPORT_BYTES, &in_panics);
        let room_bytes = most(&|node| needs[node].once, &is_fatal) + room_margin;
        // A frame beyond its estimate must not reach the end of the stack unseen.
        let margin = most(&|node| steps[node] + REPORT_BYTES + MOST_SAVED_BYTES, &is_uncounted);
        Self { needs, recurses, is_fatal, moves_stack, has_room, room_bytes, margin, room_margin }
    }

    /// The bytes that the context's limit must leave a kernel beyond its own frame.
    pub(super) fn reserve(&self, kernel: usize, most_for_recursion: usize) -> usize {
        match self.needs[kernel] {
            Need { once: 0, .. } => 0,
            Need { once, recursion } => (once + recursion.min(most_for_recursion) + self.margin)
                .next_multiple_of(16)
                .max(LEAST_RESERVE),
        }
    }

    /// Whether the stack moves to the kernel's room before this call.
    pub(super) fn moves_at(&self, caller: usize, callee: usize) -> bool {
        self.moves_stack[caller] && self.is_fatal[callee]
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

/// The functions that can only trap, and lead to the panic handler through their like.
fn fatal(functions: &[Function<'_>], graph: &CallGraph<'_>) -> Vec<bool> {
    let returns = |it: &Function<'_>| it.heading.is_kernel || it.code.iter().any(|it| it.opcode == "ret");
    let only_traps: Vec<_> = (0..graph.len())
        .map(|node| functions.get(node).is_some_and(|it| !returns(it) && graph.ends[node].is_empty()))
        .collect();
    let begins_report = |node: usize| graph.heap_call(node) == Some("begin_panic_report");
    let panics = graph.edges.filtered(|from, _| only_traps[from]).leading_to(begins_report);
    (0..graph.len()).map(|node| only_traps[node] && panics[node]).collect()
}

fn needs(graph: &CallGraph<'_>, edges: &Digraph, frames: &[usize], is_fatal: &[bool]) -> Vec<Need> {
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
        let need = Need {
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
