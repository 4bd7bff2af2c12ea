//! Churn by each way of calling the heap, in a large heap, a small one and a growing one.

use super::new_heap::CHURN;
use crate::{
    bench::{Bench, HEAP, require_empty, table},
    launch::Result,
    measures::churn_ms,
    styles::Style,
};

pub fn run(bench: &mut Bench) -> Result<()> {
    table(&["Churn's calls", "Heap", "Churn", "With `realloc`", "Registers"]);
    for style in Style::all(bench)? {
        for (name, bytes) in [("8 GiB", Some(HEAP)), ("512 MiB", Some(512 << 20)), ("growing", None)] {
            let cells =
                bytes.map_or_else(|| bench.growing_heap(), |bytes| bench.heap(bytes)).and_then(|heap| {
                    let kernels = style.kernels(bench, &heap)?;
                    let [plain, resizing] = churn_ms(&kernels, &heap, CHURN, None)?;
                    require_empty(&heap)?;
                    Ok(format!("{plain:.1} | {resizing:.1} | {}", kernels.registers("churn")?))
                });
            bench.report(&format!("{style} | {name}"), cells);
        }
    }
    Ok(())
}
