//! Keeps threads' chunks from costing a kernel half its warps, or the size of its blocks.
//!
//! The driver gives a kernel the registers of its own work and of the chunks' slow paths together. Under a cap it spills
//! around those rare calls instead. Other kernels get none: with more threads at once, they would need a larger heap.

use super::{rewrite::Rewrite, syntax::functions};

/// The most registers with which a block can have 1,024 and 512 threads.
const CAPS: [usize; 2] = [64, 128];
/// With one of these, a kernel has made its own choice.
const DIRECTIVES: [&str; 3] = [".maxnreg", ".maxntid", ".reqntid"];

/// A kernel that uses chunks.
#[derive(Clone, Copy)]
pub(super) struct User<'a> {
    pub(super) name: &'a str,
    pub(super) resizes: bool,
}

impl User<'_> {
    /// About how many registers the slow paths add. The heap's `realloc` would need some of them anyway.
    fn added(self) -> usize {
        if self.resizes { 32 } else { 56 }
    }

    fn cap(self, registers: usize) -> Option<usize> {
        CAPS.into_iter().find(|&cap| cap < registers && registers <= cap + self.added())
    }
}

/// `ptx` with a cap on each of the kernels that the chunks have taken just past one, if there is any. They come with the
/// registers that they have now.
pub(super) fn capped(ptx: &str, kernels: &[(User<'_>, usize)]) -> Option<String> {
    let caps: Vec<_> =
        kernels.iter().filter_map(|&(user, registers)| Some((user.name, user.cap(registers)?))).collect();
    if caps.is_empty() {
        return None;
    }
    let (mut edits, mut is_changed) = (Rewrite::of(ptx), false);
    for function in
        functions(ptx).iter().filter(|it| !DIRECTIVES.iter().any(|word| it.heading.words.contains(word)))
    {
        if let Some((_, cap)) = caps.iter().find(|(name, _)| *name == function.heading.name) {
            edits.insert(function.body - 1, &format!(".maxnreg {cap} "));
            is_changed = true;
        }
    }
    is_changed.then(|| edits.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kernel_just_past_a_cap_gets_it() {
        let ptx = ".entry a() { ret; } .entry b() .maxntid 256 { ret; }";
        let cap = |name, registers| {
            capped(ptx, &[(User { name, resizes: true }, registers)]).map(|it| it[11..23].to_owned())
        };
        assert_eq!([cap("a", 65), cap("a", 96)].map(Option::unwrap), [".maxnreg 64 "; 2]);
        assert_eq!(User { name: "a", resizes: false }.cap(120), Some(64));
        assert_eq!(cap("a", 142).unwrap(), ".maxnreg 128");
        assert!([("a", 64), ("a", 120), ("a", 255), ("b", 80)].iter().all(|it| cap(it.0, it.1).is_none()));
    }
}
