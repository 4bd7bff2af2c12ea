//! Refuses a build that LLVM would miscompile, and decides whether to implement std's `Allocator` trait. The host's
//! crate decides that in the same way, as each is packaged alone.

use std::{env, process::Command};

/// The pass computes wrong addresses from a `bool` and its negation, which `sort` does. Neither the source nor the PTX
/// shows which programs it harms.
const MISCOMPILED: &str = "\
this compiler's LLVM 22 miscompiles safe code for the GPU, such as `sort`, unless its pass `slsr` is off.
Build the kernels with the crate cuda-allocator-build, which sees to that, or else with

    RUSTFLAGS='-Ctarget-cpu=sm_70 -Cllvm-args=-expand-fp-convert-bits=64 -Cllvm-args=-opt-disable=slsr'";

fn main() {
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|it| it == "nvptx64") && has_llvm_22() && !disables_slsr()
    {
        eprintln!("error: {MISCOMPILED}");
        std::process::exit(1);
    }
    choose_allocator_trait();
}

fn has_llvm_22() -> bool {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let version = Command::new(rustc).arg("-vV").output().expect("rustc did not start").stdout;
    String::from_utf8_lossy(&version).contains("LLVM version: 22.")
}

fn disables_slsr() -> bool {
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let lists = flags.split(['\x1f', ' ']).filter_map(|flag| Some(flag.split_once("-opt-disable=")?.1));
    lists.flat_map(|passes| passes.split(',')).any(|pass| pass == "slsr")
}

fn choose_allocator_trait() {
    // The first nightlies of 1.100 came before the trait was stable.
    let is_stable = rustversion::cfg!(any(since(1.101), all(since(1.100), not(nightly))));
    let is_wanted = env::var_os("CARGO_FEATURE_NIGHTLY").is_some();

    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(std_allocator, unstable_allocator)");
    if is_stable || is_wanted {
        println!("cargo::rustc-cfg=std_allocator");
    }
    // Only here may the crate ask for the unstable feature, which a stable compiler refuses.
    if is_wanted && !is_stable {
        println!("cargo::rustc-cfg=unstable_allocator");
    }
}
