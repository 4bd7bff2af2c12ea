//! Decides whether to implement std's `Allocator` trait. The kernel crate's script does too, as each is packaged alone.

fn main() {
    // The first nightlies of 1.100 came before the trait was stable.
    let is_stable = rustversion::cfg!(any(since(1.101), all(since(1.100), not(nightly))));
    let is_wanted = std::env::var_os("CARGO_FEATURE_NIGHTLY").is_some();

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
