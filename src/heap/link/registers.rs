//! Keeps threads' chunks from costing a kernel half its warps, or the size of its blocks.
//!
//! The driver gives a kernel the registers of its own work and of the chunks' slow paths together. Under a cap it spills
//! around those rare calls instead. Other kernels get none: with more threads at once, they would need a larger heap.

use super::{rewrite::Rewrite, syntax::functions};
use crate::{error::Result, heap::compile::REGISTERS_FOR_ANY_BLOCK, sys::driver::jit::Usage};

/// The most registers with which a block can have 1,024 and 512 threads.
const CAPS: [usize; 2] = [REGISTERS_FOR_ANY_BLOCK, 128];
/// A kernel that spills more under its cap needs the registers for its own work.
const MOST_SPILLED_BYTES: usize = 256;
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

/// Loads `ptx`, and then again with a cap on each of the `users` that the chunks have taken just past one. A third load
/// takes back the caps that cost too much, unless all do.
pub(super) fn load_with_caps<Module>(
    ptx: &str,
    users: &[User<'_>],
    load: impl Fn(&str) -> Result<Module>,
    usage: impl Fn(&Module, &str) -> Result<Usage>,
) -> Result<Module> {
    let (plain, mut caps) = (load(ptx)?, Vec::new());
    for user in users {
        let Usage { registers, frame_bytes } = usage(&plain, user.name)?;
        caps.extend(user.cap(registers).map(|cap| (user.name, cap, frame_bytes)));
    }
    let Some(text) = with_caps(ptx, &caps) else { return Ok(plain) };
    let (capped, mut cheap) = (load(&text)?, Vec::new());
    for &(name, cap, frame_bytes) in &caps {
        if usage(&capped, name)?.frame_bytes <= frame_bytes + MOST_SPILLED_BYTES {
            cheap.push((name, cap, frame_bytes));
        }
    }
    if cheap == caps { Ok(capped) } else { with_caps(ptx, &cheap).map_or(Ok(plain), |text| load(&text)) }
}

/// Loads `ptx` with a cap on every kernel, so that no launch fails for the registers that the checked heap adds. If one
/// instruction needs more than the cap, as a wide `wgmma` does, the module has none.
pub(super) fn load_for_any_block<Module>(ptx: &str, load: impl Fn(&str) -> Result<Module>) -> Result<Module> {
    let kernels = functions(ptx).into_iter().filter(|function| function.heading.is_kernel);
    let caps: Vec<_> = kernels.map(|kernel| (kernel.heading.name, REGISTERS_FOR_ANY_BLOCK, 0)).collect();
    with_caps(ptx, &caps).and_then(|capped| load(&capped).ok()).map_or_else(|| load(ptx), Ok)
}

/// `None` if that changes nothing. A kernel's name comes with its cap, and then its frame without one.
fn with_caps(ptx: &str, caps: &[(&str, usize, usize)]) -> Option<String> {
    if caps.is_empty() {
        return None;
    }
    let (mut edits, mut is_changed) = (Rewrite::of(ptx), false);
    for function in
        functions(ptx).iter().filter(|it| !DIRECTIVES.iter().any(|word| it.heading.words.contains(word)))
    {
        if let Some((_, cap, _)) = caps.iter().find(|(name, ..)| *name == function.heading.name) {
            edits.insert(function.body - 1, &format!(".maxnreg {cap} "));
            is_changed = true;
        }
    }
    is_changed.then(|| edits.finish())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const PTX: &str = ".entry a() {} .entry hot() {} .entry own() .maxntid 256 {}";

    /// The text that stays loaded, and the number of loads. `hot` spills much under any cap.
    fn loaded(names: &[&str], resizes: bool, registers: usize) -> (String, usize) {
        let (users, loads) = (Vec::from_iter(names.iter().map(|name| User { name, resizes })), Cell::new(0));
        let load = |text: &str| {
            loads.set(loads.get() + 1);
            Ok(text.to_owned())
        };
        let usage = |text: &String, name: &str| {
            let spilled = if name == "hot" { 400 } else { 100 };
            let is_capped = text.contains(&format!("{name}() .maxnreg"));
            Ok(Usage { registers, frame_bytes: 500 + usize::from(is_capped) * spilled })
        };
        (load_with_caps(PTX, &users, load, usage).unwrap(), loads.get())
    }

    fn with_a_at(cap: usize) -> String {
        PTX.replace("a() ", &format!("a() .maxnreg {cap} "))
    }

    #[test]
    fn only_a_kernel_just_past_a_cap_gets_it() {
        for (resizes, registers, cap) in [(true, 65, 64), (true, 96, 64), (false, 120, 64), (true, 142, 128)]
        {
            assert_eq!(loaded(&["a"], resizes, registers), (with_a_at(cap), 2));
        }
        for (name, registers) in [("a", 64), ("a", 120), ("a", 255), ("own", 80)] {
            assert_eq!(loaded(&[name], true, registers), (PTX.into(), 1));
        }
    }

    #[test]
    fn a_cap_that_makes_a_kernel_spill_much_is_taken_back() {
        assert_eq!(loaded(&["hot"], true, 80), (PTX.into(), 2));
        assert_eq!(loaded(&["a", "hot"], true, 80), (with_a_at(64), 3));
    }
}
