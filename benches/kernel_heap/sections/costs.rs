//! What the heap costs around a kernel: compiling, and asking about it from the host.

use cuda_allocator::{CompileOptions, KernelHeap};

use crate::{
    bench::{Bench, HEAP, table},
    call_sites::{nvcc_seconds_for_mallocs, seconds_for_one_and_twenty_pushes, seconds_for_pushes, uncached},
    launch::{Result, median_of, size_name},
    population::{Population, Sizes},
    styles::unchanged_cpp,
    support::timing::timed,
};

pub fn run(bench: &mut Bench) -> Result<()> {
    let (one, twenty) = seconds_for_one_and_twenty_pushes(2)?;
    table(&["NVRTC, for `Vector::push` at", "Seconds"]);
    println!("| one site | {one:.2} |\n| 20 sites | {twenty:.2} |");
    println!("| five sites, with `-G` | {:.2} |", seconds_for_pushes(&CompileOptions::new().flag("-G"), 5)?);

    table(&["nvcc, for `malloc` at so many sites", "Seconds"]);
    for sites in [1, 20] {
        bench.report(
            &sites.to_string(),
            nvcc_seconds_for_mallocs(sites).map(|seconds| format!("{seconds:.2}")),
        );
    }

    table(&["`link`, for so many kernels that allocate", "Seconds"]);
    for kernels in [1, 10, 100] {
        bench
            .row(&kernels.to_string(), HEAP, |_, heap| Ok(format!("{:.2}", seconds_to_link(heap, kernels)?)));
    }

    table(&["Call on the host", "Heap", "µs"]);
    for bytes in [1 << 30, HEAP] {
        bench.row(&format!("`stats` | {}, empty", size_name(bytes as u64)), bytes, |_, heap| {
            microseconds(11, || heap.stats())
        });
    }
    bench.row(&format!("`stats` | {}, half full", size_name(HEAP as u64)), HEAP, |kernels, heap| {
        let sizes = Sizes::octaves(16, 8);
        let population = Population::aged(kernels, heap, sizes, 50)?;
        let time = microseconds(11, || heap.stats())?;
        population.clear()?;
        Ok(time)
    });
    bench.row(
        &format!("`failures_on` a stream | {}, empty", size_name(HEAP as u64)),
        HEAP,
        |kernels, heap| microseconds(101, || heap.failures_on(&kernels.stream)),
    );
    Ok(())
}

/// The time to link so many kernels and to load each, which the driver may leave until then.
fn seconds_to_link(heap: &KernelHeap, kernels: usize) -> Result<f64> {
    let prefix = uncached("replace");
    let names = Vec::from_iter((0..kernels).map(|number| format!("{prefix}_{number}")));
    let kernel = |(number, name): (usize, &String)| {
        format!(
            "extern \"C\" __global__ void {name}(void** blocks) {{
  free(blocks[threadIdx.x]);
  blocks[threadIdx.x] = malloc(threadIdx.x + {number});
}}
"
        )
    };
    let ptx = unchanged_cpp(&names.iter().enumerate().map(kernel).collect::<String>())?;
    let link = || -> Result<_> {
        let module = heap.link(ptx)?;
        Ok(names.iter().map(|name| module.load_function(name)).collect::<Result<Vec<_>, _>>()?)
    };
    Ok(timed(link)?.0)
}

/// The median time of a call, by the CPU's clock.
fn microseconds<T>(repeats: u32, call: impl Fn() -> cuda_allocator::Result<T>) -> Result<String> {
    let time = median_of(repeats, || Ok(1e6 * timed(|| call().map(drop))?.0))?;
    Ok(format!("{time:.1}"))
}
