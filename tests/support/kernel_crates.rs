//! The crates of Rust kernels that the tests and the benchmarks load. They build at first use, so that compiling
//! a test needs no rust-src.

use std::{env, fs, path::Path};

use cuda_allocator_build::Builder;

/// Each build's name, its folder in the checkout, and all its features. `.ci/bundle` builds every one ahead.
pub const ALL: &[(&str, &str, &[&str])] = &[
    ("tests", "tests/heap/rust", &[]),
    ("threads", "tests/heap/threads/kernels", &[]),
    ("threads-recursive", "tests/heap/threads/kernels", &["recursion"]),
    ("lists", "tests/containers/list/rust", &[]),
    ("table", "tests/containers/table/rust", &[]),
    ("bench", "benches/kernel_heap/rust", &["ours"]),
    ("crates", "benches/kernel_heap/crates", &[]),
    ("bench-cuda-malloc", "benches/kernel_heap/rust", &[]),
    ("differential-atomics", DIFFERENTIAL, &["atomics"]),
    ("differential-big_integers", DIFFERENTIAL, &["big_integers"]),
    ("differential-collections", DIFFERENTIAL, &["collections"]),
    ("differential-costs", DIFFERENTIAL, &["costs"]),
    ("differential-floats", DIFFERENTIAL, &["floats"]),
    ("differential-formatting", DIFFERENTIAL, &["formatting"]),
    ("differential-integers", DIFFERENTIAL, &["integers"]),
    ("differential-json", DIFFERENTIAL, &["json"]),
    ("differential-slices", DIFFERENTIAL, &["slices"]),
    ("differential-text", DIFFERENTIAL, &["text"]),
    ("differential-threads", DIFFERENTIAL, &["threads"]),
];
const DIFFERENTIAL: &str = "tests/heap/differential/rust";

/// Names a folder of PTX that was built ahead, for a GPU host that has no Rust.
const BUILT_AHEAD: &str = "RUST_KERNELS_PTX";

/// The PTX of a build in `ALL`, which is also left as `target/kernels/NAME.ptx`.
pub fn ptx(name: &str) -> String {
    let file = format!("{name}.ptx");
    if let Some(folder) = env::var_os(BUILT_AHEAD) {
        let file = Path::new(&folder).join(file);
        return fs::read_to_string(&file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    }
    let (_, folder, features) = ALL.iter().find(|build| build.0 == name).expect("the name is not in `ALL`");
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"));
    let target_dir = checkout.join("target/kernels");
    let builder = Builder::for_package(checkout.join(folder)).default_features(false).features(*features);
    let ptx = builder.target_dir(&target_dir).compile().unwrap();
    fs::write(target_dir.join(file), &ptx).unwrap();
    ptx
}
