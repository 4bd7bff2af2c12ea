//! Kernels in Rust and unchanged C++, through `KernelHeap::link`.

use cuda_allocator::{compile, cudarc::nvrtc::Ptx};

use crate::{
    bench::{Bench, HEAP, table},
    kernel_crates,
    launch::{
        Argument::{self, Array, Number, Ours},
        Kernels, Result, median_of,
    },
    styles::unchanged_cpp,
};

/// CUDA's `malloc` would take minutes on many more.
const FEW: u32 = 20_000;
pub const MANY: u32 = 10_000_000;

/// A kernel that takes an array and a count, and in which each thread sums the numbers below its length.
#[derive(Clone, Copy)]
struct Sums {
    kernel: &'static str,
    length_bits: u32,
    /// How many collections hold the numbers.
    copies: u32,
}

const LISTS: Sums = Sums { kernel: "lists", length_bits: 7, copies: 1 };
const MAPS: Sums = Sums { kernel: "maps", length_bits: 5, copies: 2 };

impl Sums {
    /// The median milliseconds. Every thread's sum is checked.
    fn time(self, kernels: &Kernels, threads: u32, repeats: u32, rest: &[Argument<'_>]) -> Result<f32> {
        let sums = kernels.stream.alloc_zeros::<u64>(threads.div_ceil(2) as usize)?;
        let view = sums.as_view();
        let arguments = [&[Array(&view), Number(threads)], rest].concat();
        let time = median_of(repeats, || kernels.time(self.kernel, threads, &arguments))?;
        let length = |thread: u32| thread.wrapping_mul(2_654_435_761) >> (32 - self.length_bits);
        let expected = (0..threads).map(|thread| self.copies * (0..length(thread)).sum::<u32>());
        let sums = kernels.stream.clone_dtoh(&sums)?;
        let is_right =
            bytemuck::cast_slice(&sums).iter().zip(expected).all(|(&sum, it): (&u32, _)| sum == it);
        if is_right { Ok(time) } else { Err("a sum is wrong".into()) }
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let context = bench.device.context().ok_or("no context")?;
    let rust = Ptx::from_src(kernel_crates::ptx("bench"));
    let rust_on_cuda = Ptx::from_src(kernel_crates::ptx("bench-cuda-malloc"));
    let cpp = unchanged_cpp(include_str!("../linked_list.cu"))?;

    let (few, many) = (format!("{FEW} threads"), format!("{MANY} threads"));
    let on_cuda = format!("CUDA `malloc`, {few}");
    table(&["Kernel", &on_cuda, &few, "Times as fast", &many, "In a growing heap", "Registers"]);
    for (name, sums, ptx, on_cuda) in [
        ("Rust: `Vec`", LISTS, &rust, &rust_on_cuda),
        ("Rust: `HashMap` of `Box`es, and `BTreeMap`", MAPS, &rust, &rust_on_cuda),
        ("C++: a list by `new` and `delete`", LISTS, &cpp, &cpp),
    ] {
        bench.row(name, HEAP, |_, heap| {
            let builtin = Kernels::new(&bench.stream, context.load_module(on_cuda.clone())?)?;
            let ours = Kernels::new(&bench.stream, heap.link(ptx.clone())?)?;
            let (slow, few) = (sums.time(&builtin, FEW, 3, &[])?, sums.time(&ours, FEW, 21, &[])?);
            let (many, registers) = (sums.time(&ours, MANY, 3, &[])?, ours.registers(sums.kernel)?);
            let growing = bench.growing_heap()?;
            let grown = sums.time(&Kernels::new(&bench.stream, growing.link(ptx.clone())?)?, MANY, 3, &[])?;
            Ok(format!("{slow:.1} | {few:.3} | {:.0} | {many:.1} | {grown:.1} | {registers}", slow / few))
        });
    }
    bench.row("C++: the header's `Vector`", HEAP, |_, heap| {
        let ours = Kernels::new(&bench.stream, compile(&bench.device, include_str!("../vector.cu"))?)?;
        let (few, many) =
            (LISTS.time(&ours, FEW, 21, &[Ours(heap)])?, LISTS.time(&ours, MANY, 3, &[Ours(heap)])?);
        let grown = LISTS.time(&ours, MANY, 3, &[Ours(&bench.growing_heap()?)])?;
        Ok(format!(" | {few:.3} | | {many:.1} | {grown:.1} | {}", ours.registers(LISTS.kernel)?))
    });
    Ok(())
}
