//! Churn with a `Local` in each thread, in C++ and in Rust.

use cuda_allocator::{CompileOptions, compile_with, cudarc::nvrtc::Ptx};

use super::linked::MANY;
use crate::{
    bench::{Bench, HEAP, table},
    kernel_crates,
    launch::{Kernels, Result, size_name, with_workloads},
    measures::churn_ms,
};

pub fn run(bench: &mut Bench) -> Result<()> {
    let rust = Ptx::from_src(kernel_crates::ptx("bench"));
    let cpp =
        compile_with(&bench.device, include_str!("../local.cu"), &with_workloads(CompileOptions::new()))?;
    let cpp = Kernels::new(&bench.stream, cpp)?;

    table(&["`Local` of", "C++: churn", "C++: with `realloc`", "Rust: churn", "Rust: with `realloc`"]);
    let cells = |[plain, resizing]: [f32; 2]| format!("{plain:.1} | {resizing:.1}");
    bench.row("none", HEAP, |kernels, heap| Ok(cells(churn_ms(kernels, heap, MANY, None)?) + " | |"));
    for estimate in [8 << 10, 4 << 10, 2 << 10, 1 << 10, 256] {
        bench.row(&size_name(estimate.into()), HEAP, |_, heap| {
            let rust = Kernels::new(&bench.stream, heap.link(rust.clone())?)?;
            let [cpp, rust] = [&cpp, &rust].map(|kernels| churn_ms(kernels, heap, MANY, Some(estimate)));
            Ok(format!("{} | {}", cells(cpp?), cells(rust?)))
        });
    }
    Ok(())
}
