//! Has `cargo test --doc` run the programs in the manual, and the suites of programs that must not compile.

macro_rules! pages {
    ($($(#[$condition:meta])? $name:ident: $path:literal,)*) => {$(
        $(#[$condition])?
        #[doc = include_str!(concat!("../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    buffers: "docs/buffers.md",
    collections: "docs/collections.md",
    debugging: "docs/debugging.md",
    #[cfg(feature = "dlpack")]
    dlpack: "docs/dlpack.md",
    existing_code: "docs/existing-code.md",
    graphs: "docs/graphs.md",
    handoff: "docs/handoff.md",
    kernels: "docs/kernels.md",
    launch_plans: "docs/launch-plans.md",
    lists: "docs/lists.md",
    memory: "docs/memory.md",
    nested: "docs/nested.md",
    pinned: "docs/pinned.md",
    #[cfg(target_os = "linux")]
    processes: "docs/processes.md",
    serving: "docs/serving.md",
    several_gpus: "docs/several-gpus.md",
    tables: "docs/tables.md",
    handoff_misuse: "tests/compile_fail/handoff.md",
    nested_misuse: "tests/compile_fail/nested.md",
    table_misuse: "tests/compile_fail/table.md",
    view_misuse: "tests/compile_fail/views.md",
}
