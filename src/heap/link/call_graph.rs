//! Which of a module's functions may call which.

use std::collections::{HashMap, HashSet};

use super::{
    digraph::Digraph,
    merge::replacement,
    syntax::{Call, Function, Heading, Instruction},
    tokens::Tokens,
};

/// The first nodes are the functions that have a body, in their order. Next comes each of the heap's calls that is
/// declared, and then a node for each signature, which leads to all the functions that a pointer of it can name.
pub(super) struct CallGraph<'a> {
    pub(super) edges: Digraph,
    /// For each function, its calls with their nodes. A function of the driver's, such as `vprintf`, has none.
    pub(super) calls: Vec<Vec<(Call<'a>, Option<usize>)>>,
    /// Without their prefix.
    heap_calls: Vec<&'a str>,
    pub(super) is_address_taken: Vec<bool>,
    /// For each function, the indices of the instructions at which a thread ends without a trap.
    pub(super) ends: Vec<Vec<usize>>,
}

impl<'a> CallGraph<'a> {
    pub(super) fn of(ptx: &'a str, functions: &[Function<'a>], declarations: &[Heading<'a>]) -> Self {
        let mut named: Vec<_> = functions.iter().map(|function| &function.heading).collect();
        let externs = || declarations.iter().filter(|heading| heading.is_extern);
        let (headings, heap_calls): (Vec<_>, Vec<_>) =
            externs().filter_map(|heading| Some((heading, replacement(heading.name)?))).unzip();
        named.extend(headings);
        let mut nodes: HashMap<_, _> = externs().map(|heading| (heading.name, None)).collect();
        nodes.extend(named.iter().enumerate().map(|(node, heading)| (heading.name, Some(node))));

        let mut signatures = HashMap::new();
        let mut with_node = |call: Call<'a>| {
            let next = named.len() + signatures.len();
            let by_pointer =
                || Some(*signatures.entry((call.has_result, call.arguments.len)).or_insert(next));
            let node = nodes.get(call.target).copied().unwrap_or_else(by_pointer);
            (call, node)
        };
        let mut calls = Vec::new();
        for function in functions {
            let sites = function.code.iter().filter_map(|instruction| instruction.as_call(ptx));
            calls.push(sites.map(&mut with_node).collect::<Vec<_>>());
        }

        // A name that stands anywhere but in a heading or as a call's target is an address.
        let mut other_uses = vec![0isize; named.len() + signatures.len()];
        let headings = functions.iter().map(|function| &function.heading).chain(declarations);
        let accounted = headings.map(|it| it.name).chain(calls.iter().flatten().map(|(call, _)| call.target));
        for (name, change) in
            Tokens::new(ptx).map(|token| (token.text, 1)).chain(accounted.map(|name| (name, -1)))
        {
            if let Some(&Some(node)) = nodes.get(name) {
                other_uses[node] += change;
            }
        }
        let is_kernel = |node: usize| named.get(node).is_some_and(|heading| heading.is_kernel);
        let is_address_taken: Vec<_> =
            other_uses.iter().enumerate().map(|(node, &uses)| uses > 0 && !is_kernel(node)).collect();

        let mut edges: Vec<Vec<_>> =
            calls.iter().map(|it| it.iter().filter_map(|call| call.1).collect()).collect();
        edges.resize(is_address_taken.len(), Vec::new());
        for (node, heading) in named.iter().enumerate().filter(|&(node, _)| is_address_taken[node]) {
            if let Some(&signature) = signatures.get(&(heading.has_result, heading.parameters.len)) {
                edges[signature].push(node);
            }
        }
        let returns = functions.iter().map(|function| function.has("ret"));
        let traps = |name: &str| matches!(name, "end_report" | "report_exhaustion");
        let returns: Vec<_> = returns.chain(heap_calls.iter().map(|name| !traps(name))).collect();
        let never_returns = |instruction: &Instruction<'_>| {
            instruction
                .as_call(ptx)
                .and_then(|call| *nodes.get(call.target)?)
                .is_some_and(|node| !returns[node])
        };
        // A thread releases its chunks at its end.
        let ends: Vec<_> = functions.iter().map(|function| ends_of(function, never_returns)).collect();
        // It needs what a `free` does, so it stands for one where it can.
        let takers = (0..heap_calls.len()).filter(|&index| takes_chunks(heap_calls[index]));
        let release = takers
            .max_by_key(|&index| heap_calls[index] == "thread_free")
            .map(|index| functions.len() + index);
        for node in (0..functions.len()).filter(|&node| !is_kernel(node) && !ends[node].is_empty()) {
            edges[node].extend(release);
        }
        Self { edges: Digraph(edges), calls, heap_calls, is_address_taken, ends }
    }

    pub(super) fn len(&self) -> usize {
        self.edges.0.len()
    }

    /// The node's name without its prefix, if it is one of the heap's calls.
    pub(super) fn heap_call(&self, node: usize) -> Option<&'a str> {
        self.heap_calls.get(node.checked_sub(self.calls.len())?).copied()
    }

    /// Whether the driver will find a cycle. It takes a pointer to lead to any function whose address is taken, whatever
    /// its signature. `on_cycles` has the nodes that lie on one of this graph.
    pub(super) fn may_recurse(&self, on_cycles: &[bool]) -> bool {
        let calls_by_pointer = self.edges.leading_to(|node| self.is_pointer(node));
        (0..self.len()).any(|node| on_cycles[node] || (self.is_address_taken[node] && calls_by_pointer[node]))
    }

    pub(super) fn is_pointer(&self, node: usize) -> bool {
        node >= self.calls.len() + self.heap_calls.len()
    }
}

/// Whether one of the heap's calls is given the thread's chunks.
pub(super) fn takes_chunks(heap_call: &str) -> bool {
    heap_call.starts_with("thread_")
}

/// LLVM also writes `exit` where no thread can get: after a `trap`, and after a call that never returns.
fn ends_of(function: &Function<'_>, never_returns: impl Fn(&Instruction<'_>) -> bool) -> Vec<usize> {
    let targets: HashSet<_> = function.labels.values().flatten().collect();
    let stops =
        |it: &Instruction<'_>| !it.is_guarded && (matches!(it.opcode, "trap" | "exit") || never_returns(it));
    let ends = |&index: &usize| match function.code[index].opcode {
        "ret" => function.heading.is_kernel,
        "exit" => index == 0 || targets.contains(&index) || !stops(&function.code[index - 1]),
        _ => false,
    };
    (0..function.code.len()).filter(ends).collect()
}
