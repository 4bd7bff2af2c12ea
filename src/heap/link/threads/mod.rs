//! Gives each thread of a module some state of its own: its chunks, and the depth at which its stack runs low.
//!
//! PTX has no variables of a thread that outlive a call. So each kernel keeps the state in its frame, and every function
//! gets its address as a further parameter. That holds for any grid, and wherever the GPU moves a warp.
//!
//! ```text
//!   | room for a panic | StackWatch | ThreadChunks |
//!                                   ^ the address
//! ```

#[cfg(test)]
mod tests;

use super::{
    call_graph::{CallGraph, takes_chunks},
    habits::Habits,
    merge::Calls,
    registers::User,
    rewrite::Rewrite,
    stack::Stacks,
    syntax::{Function, Instruction, List, Module},
};

const ADDRESS: &str = "%__cuda_allocator_thread";
/// As in `calls.cu`, with its padding.
const WATCH_BYTES: usize = 16;
/// As in `thread_heap.cuh`.
const CHUNKS_BYTES: usize = 336;
/// Their start, which a kernel must write.
const START_BYTES: usize = 16;

/// A module whose threads have their state.
pub(super) struct Threaded<'a> {
    pub(super) ptx: String,
    /// The kernels that need more stack than the driver gives them, and how many bytes more.
    pub(super) reserves: Vec<(&'a str, usize)>,
    pub(super) with_chunks: Vec<User<'a>>,
    may_recurse: bool,
}

impl Threaded<'_> {
    /// The build of `calls` that is faster in this module. With chunks, the calls yield in either.
    pub(super) fn suited(&self, calls: Calls) -> Calls {
        if self.may_recurse || !self.with_chunks.is_empty() { calls.inlined() } else { calls }
    }
}

/// A kernel gets at most `most_for_recursion` bytes of stack for that.
pub(super) fn thread<'a>(ptx: &'a str, calls: Calls, most_for_recursion: usize) -> Threaded<'a> {
    let Module { functions, declarations } = Module::read(ptx);
    let graph = CallGraph::of(ptx, &functions, &declarations);
    let stacks = Stacks::of(&functions, &graph, calls);
    let may_recurse = graph.may_recurse(&stacks.recurses);
    let gets_chunks = |node: usize| graph.heap_call(node).is_some_and(takes_chunks);
    let uses_chunks = graph.edges.leading_to(gets_chunks);
    let reserve = |kernel: usize| stacks.reserve(kernel, most_for_recursion);
    let kernels = functions.iter().enumerate().filter(|(_, function)| function.heading.is_kernel);
    let resizes = graph
        .edges
        .leading_to(|node| matches!(graph.heap_call(node), Some("thread_try_resize" | "realloc_in")));
    let user =
        |(node, kernel): (usize, &Function<'a>)| User { name: kernel.heading.name, resizes: resizes[node] };
    let with_chunks: Vec<_> = kernels.clone().filter(|&(node, _)| uses_chunks[node]).map(user).collect();
    let reserves = kernels.map(|(node, kernel)| (kernel.heading.name, reserve(node)));
    let reserves = reserves.filter(|&(_, bytes)| bytes > 0).collect();

    // Nothing can follow a variadic function's last parameter, and a list of targets may name one of the driver's.
    // Rust has neither, and C++ that does goes without the watch.
    let is_fixed = functions.iter().any(|it| it.heading.parameters.is_variadic || it.has(".calltargets"));
    let is_watched = stacks.recurses.contains(&true) && !is_fixed;
    if with_chunks.is_empty() && !is_watched && stacks.rooms.iter().all(|&bytes| bytes == 0) {
        return Threaded { ptx: ptx.into(), reserves, with_chunks, may_recurse };
    }
    let habits = Habits::of(&functions, &graph, &stacks.is_fatal);
    let mut edits = Rewrite::of(ptx);
    let parameter = format!(".reg .b32 {ADDRESS}");
    for heading in declarations.iter().filter(|heading| !heading.is_extern && !heading.is_kernel) {
        append(&mut edits, heading.parameters, "", &parameter);
    }
    for (node, function) in functions.iter().enumerate() {
        if function.heading.is_kernel {
            let chunks = if uses_chunks[node] { CHUNKS_BYTES } else { START_BYTES };
            edits.insert(
                function.body,
                &declare_state(stacks.rooms[node], chunks, habits.light_requests(node)),
            );
            edits.insert(function.body, &set_floor(stacks.safe_depth(node, reserve(node)), reserve(node)));
            for jump in early_returns(function) {
                edits.replace(jump.span.clone(), &format!("{} ret;", jump.guard(ptx)));
            }
        } else {
            append(&mut edits, function.heading.parameters, "", &parameter);
        }
        if stacks.recurses[node] {
            edits.insert(function.body, &watch());
        }
        for (call, callee) in &graph.calls[node] {
            let Some(callee) = *callee else { continue };
            if let Some(depth) = stacks.depth_after_move(node, callee) {
                edits.insert(call.start, &move_stack(call.guard, depth));
            }
            if graph.heap_call(callee).is_none() || gets_chunks(callee) {
                append(&mut edits, call.arguments, ",", ADDRESS);
            }
        }
        for prototype in function.code.iter().filter_map(|instruction| instruction.as_prototype(ptx)) {
            append(&mut edits, prototype, "", ".reg .b32 _");
        }
        for end in graph.ends[node].iter().filter(|_| uses_chunks[node]).map(|&index| &function.code[index]) {
            let guard = end.guard(ptx);
            edits.insert(end.span.start, &format!("{guard} call __cuda_allocator_thread_end, ({ADDRESS});"));
        }
    }
    Threaded { ptx: edits.finish(), reserves, with_chunks, may_recurse }
}

/// The jumps to a `ret` that a kernel makes before anything can have allocated, as for an index that is out of range.
///
/// They must skip the release of chunks. If they shared that call, ptxas would take all of the kernel for divergent code,
/// and reload its uniform registers at each access to memory.
fn early_returns<'f, 'a>(kernel: &'f Function<'a>) -> impl Iterator<Item = &'f Instruction<'a>> {
    let returns =
        |&index: &usize| kernel.code.get(index).is_some_and(|it| it.opcode == "ret" && !it.is_guarded);
    let first_label = kernel.labels.values().flatten().copied().min().unwrap_or(0);
    let start = kernel.code[..first_label].iter().take_while(|it| it.opcode != "call");
    start.filter(move |it| {
        let targets = it.operands.first().and_then(|label| kernel.labels.get(label));
        it.opcode == "bra" && targets.is_some_and(|targets| targets.iter().all(returns))
    })
}

/// `separator` comes before a list that was left out.
fn append(edits: &mut Rewrite<'_>, list: List, separator: &str, item: &str) {
    let text = match list {
        List { is_written: false, .. } => format!("{separator} ({item})"),
        List { len: 0, .. } => item.into(),
        _ => format!(", {item}"),
    };
    edits.insert(list.end, &text);
}

/// The start of a kernel.
fn declare_state(room: usize, chunks: usize, light_requests: usize) -> String {
    let offset = room + WATCH_BYTES;
    format!(
        ".local .align 16 .b8 __cuda_allocator_state[{}]; .reg .b32 {ADDRESS}; \
         mov.u32 {ADDRESS}, __cuda_allocator_state; add.u32 {ADDRESS}, {ADDRESS}, {offset}; \
         st.local.v4.b32 [{ADDRESS}], {{{light_requests}, 0, 0, 0}};",
        offset + chunks
    )
}

/// Puts the watch's floor at `depth` below the kernel's frame.
fn set_floor(depth: usize, reserve: usize) -> String {
    format!(
        "{{ .reg .b32 %floor; stacksave.u32 %floor; sub.u32 %floor, %floor, {depth}; \
         st.local.v2.b32 [{ADDRESS}+-{WATCH_BYTES}], {{%floor, {reserve}}}; }}"
    )
}

/// The start of a function that may recurse.
fn watch() -> String {
    format!(
        "{{ .reg .b32 %top, %floor, %watch; .reg .pred %is_low; stacksave.u32 %top; \
         sub.u32 %watch, {ADDRESS}, {WATCH_BYTES}; ld.local.b32 %floor, [%watch]; setp.lt.u32 %is_low, %top, %floor; \
         @%is_low call __cuda_allocator_note_low_stack, (%watch); }}"
    )
}

/// Starts a new stack at the top of the room. A reserve of zero tells the watch that nothing lies below its floor.
fn move_stack(guard: &str, depth: usize) -> String {
    format!(
        "{{ .reg .b32 %top, %floor; sub.u32 %top, {ADDRESS}, {WATCH_BYTES}; sub.u32 %floor, %top, {depth}; \
         {guard} st.local.v2.b32 [%top], {{%floor, 0}}; {guard} stackrestore.u32 %top; }}"
    )
}
