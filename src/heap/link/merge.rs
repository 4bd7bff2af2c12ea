//! Makes one PTX module of a foreign one and the heap's calls.
//!
//! The driver's linker could join two units instead, but it compiles each alone. Kernels then take half as many
//! registers again, and one with tight `__launch_bounds__` does not link at all. Every line of the foreign text
//! keeps its number, so the driver's log points at the right place.

use super::{
    rewrite::Rewrite,
    syntax::read_name,
    tokens::{Token, Tokens},
};

/// The name of each of the heap's calls starts with this.
const PREFIX: &str = "__cuda_allocator_";

/// One build of `calls.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Calls {
    ptx: &'static str,
    /// The same with `CUDA_ALLOCATOR_INLINE`.
    inlined_ptx: &'static str,
    /// Where the module's link to the heap lies, as a state space.
    space: &'static str,
    /// What they take of the stack together, where the driver does not count it.
    pub(super) stack_bytes: usize,
}

impl Calls {
    /// Its common paths are always inlined.
    pub(super) const PORTABLE: Self = {
        let ptx = include_str!("../../../ptx/calls_sm70.ptx");
        Self { ptx, inlined_ptx: ptx, space: ".const", stack_bytes: 704 }
    };
    /// With one-way fences and warp reductions, which make a kernel full of calls about a tenth faster.
    pub(super) const FROM_HOPPER: Self = Self {
        ptx: include_str!("../../../ptx/calls_sm90.ptx"),
        inlined_ptx: include_str!("../../../ptx/inlined_calls_sm90.ptx"),
        space: ".const",
        stack_bytes: Self::PORTABLE.stack_bytes,
    };

    /// With `CUDA_ALLOCATOR_CHECKED`, for any GPU.
    pub(super) const CHECKED: Self = {
        let ptx = include_str!("../../../ptx/checked_calls_sm70.ptx");
        Self { ptx, inlined_ptx: ptx, space: ".const", stack_bytes: 896 }
    };

    /// The faster build for a module that may recurse. `yield.cuh` says why.
    pub(super) fn inlined(self) -> Self {
        Self { ptx: self.inlined_ptx, ..self }
    }

    /// For a module that needs all the constant memory itself. Each call then begins with a slower load.
    pub(super) fn without_constant_memory(self) -> Self {
        Self { space: ".global", ..self }
    }

    /// `driver` is 1000 × major + 10 × minor.
    pub(super) fn best_for(compute_capability: (u32, u32), driver: u32) -> Self {
        if compute_capability >= (9, 0) && driver >= 12_080 { Self::FROM_HOPPER } else { Self::PORTABLE }
    }

    /// What follows `directive` at the top.
    fn header(self, directive: &str) -> Option<Token<'static>> {
        operand_of(self.ptx, directive)
    }

    /// All after the top, which holds no comment.
    fn on_one_line(self) -> String {
        let start = self.header(".address_size").map_or(0, |size| size.span().end);
        self.ptx[start..].replace(['\r', '\n'], " ").replace(".const", self.space)
    }
}

/// The call that stands in for an undefined function, without its prefix.
pub(super) fn replacement(name: &str) -> Option<&str> {
    // Most compilers turn `new` and `delete` into `malloc` and `free`. clang can leave their mangled names.
    let operator = |names: [&str; 2]| names.into_iter().find_map(|start| name.strip_prefix(start));
    let parameters = (operator(["_Znwm", "_Znam"]), operator(["_ZdlPv", "_ZdaPv"]));
    Some(match (name, parameters) {
        ("malloc", _) | (_, (Some(""), _)) => "malloc",
        ("free", _) | (_, (_, Some(""))) => "free",
        ("__cuda_syscall_aligned_malloc", _) | (_, (Some("St11align_val_t"), _)) => "aligned_malloc",
        ("memcmp" | "bcmp", _) => "memcmp",
        ("strlen", _) => "strlen",
        (_, (Some("RKSt9nothrow_t"), _)) => "malloc_ignoring_1",
        (_, (Some("St11align_val_tRKSt9nothrow_t"), _)) => "aligned_malloc_ignoring_1",
        (_, (_, Some("m" | "St11align_val_t" | "RKSt9nothrow_t"))) => "free_ignoring_1",
        (_, (_, Some("mSt11align_val_t" | "St11align_val_tRKSt9nothrow_t"))) => "free_ignoring_2",
        _ => name.strip_prefix(PREFIX)?,
    })
}

/// Whether the target is one for which the driver keeps a warp's lanes in step. [`merge`] raises any such.
pub(super) fn runs_in_lockstep(ptx: &str) -> bool {
    operand_of(ptx, ".target").and_then(|target| level(target.text)).is_some_and(|target| target < (70, 0))
}

/// Whether it declares a function that [`merge`] would supply.
pub(super) fn calls_the_heap(ptx: &str) -> bool {
    let mut tokens = Tokens::new(ptx);
    while tokens.any(|token| token.text == ".extern") {
        if matches!(declaration(&mut tokens), Some((Declared::Function(name), _)) if replacement(name).is_some())
        {
            return true;
        }
    }
    false
}

/// `ptx` with `calls` after its top, and with its undefined allocation functions pointed at them.
pub(super) fn merge(ptx: &str, calls: Calls) -> String {
    let mut merged = Rewrite::of(ptx);
    let (mut tokens, mut redirected) = (Tokens::new(ptx), Vec::new());
    while let Some(token) = tokens.next() {
        match token.text {
            ".version" | ".target" => {
                if let Some((theirs, ours)) = tokens.next().zip(calls.header(token.text))
                    && level(theirs.text).is_some_and(|theirs| Some(theirs) < level(ours.text))
                {
                    merged.replace(theirs.span(), ours.text);
                }
            }
            ".address_size" => {
                let end = tokens.next().unwrap_or(token).span().end;
                merged.insert(end, &calls.on_one_line());
            }
            ".extern" => {
                let Some((declared, end)) = declaration(&mut tokens) else { break };
                match declared {
                    Declared::Function(name) => match replacement(name) {
                        Some(call) => redirected.push((name, call)),
                        None => continue,
                    },
                    // Declared and never defined, it would be given zeroed memory and a mere warning. Undeclared,
                    // its first use is an error.
                    Declared::Variable => {}
                    Declared::Other => continue,
                }
                merged.erase(token.span().start..end);
            }
            name => {
                if let Some((_, call)) = redirected.iter().find(|(declared, _)| *declared == name) {
                    merged.replace(token.span(), &[PREFIX, call].concat());
                }
            }
        }
    }
    merged.finish()
}

/// What follows the first `directive` of a text.
pub(super) fn operand_of<'a>(ptx: &'a str, directive: &str) -> Option<Token<'a>> {
    Tokens::new(ptx).skip_while(|token| token.text != directive).nth(1)
}

/// Orders versions such as `8.6`, and targets such as `sm_90a`.
pub(super) fn level(text: &str) -> Option<(u32, u32)> {
    match text.strip_prefix("sm_") {
        Some(target) => Some((target.trim_end_matches(char::is_alphabetic).parse().ok()?, 0)),
        None => text.split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok())),
    }
}

enum Declared<'a> {
    Function(&'a str),
    Variable,
    /// Such as shared memory whose size the launch gives.
    Other,
}

/// Reads what follows an `.extern`, and gives where it ends. `None` if it never does.
fn declaration<'a>(tokens: &mut Tokens<'a>) -> Option<(Declared<'a>, usize)> {
    let kind = tokens.next()?.text;
    let mut words = tokens.clone();
    let end = tokens.find(|token| token.text == ";")?;
    let name = read_name(&mut words).map(|(_, name)| name).filter(|name| name.span().end < end.span().end);
    let declared = match (kind, name) {
        (".func", Some(name)) => Declared::Function(name.text),
        (".global" | ".const", _) => Declared::Variable,
        _ => Declared::Other,
    };
    Some((declared, end.span().end))
}
