//! What a call to the heap costs a kernel in compile time, registers and code. None of it needs a GPU.

use std::{
    fs,
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
};

use cuda_allocator::CompileOptions;

use crate::benchmark::{
    call_sites::{CAPABILITY, seconds_for_one_and_twenty_pushes, seconds_for_pushes, source},
    launch::{OURS, Result, with_workloads},
};

/// Keeps the other tests from compiling while one is timed.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
#[ignore = "needs NVRTC"]
fn twenty_call_sites_compile_almost_as_fast_as_one() -> Result<()> {
    let _alone = alone();
    let (one, twenty) = seconds_for_one_and_twenty_pushes(5)?;
    println!("{one:.2} s for one site, and {twenty:.2} s for twenty");
    assert!(twenty <= 2.5 * one);
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn five_call_sites_compile_for_a_debugger_in_ten_seconds() -> Result<()> {
    let (_alone, options) = (alone(), CompileOptions::new().flag("-G"));
    let seconds = seconds_for_pushes(&options, 5)?.min(seconds_for_pushes(&options, 5)?);
    println!("{seconds:.2} s");
    assert!(seconds < 10.0);
    Ok(())
}

/// What `cuobjdump` says with `option` about the cubin of `source`.
fn dump(source: &str, option: &str) -> Result<String> {
    dump_with(CompileOptions::new(), source, option)
}

fn dump_with(options: CompileOptions, source: &str, option: &str) -> Result<String> {
    let cubin = tempfile::NamedTempFile::new()?.into_temp_path();
    fs::write(&cubin, with_workloads(options).image(source, CAPABILITY)?)?;
    let output = Command::new("cuobjdump").arg(option).arg(&cubin).output();
    match output.map_err(|error| format!("cuobjdump did not start: {error}"))? {
        output if output.status.success() => Ok(String::from_utf8(output.stdout)?),
        output => Err(format!("cuobjdump failed: {}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}

/// Reads `Function NAME:`, and `REG:COUNT` after it.
fn registers(usage: &str, kernel: &str) -> Result<u32> {
    let (_, rest) =
        usage.split_once(&format!("Function {kernel}:")).ok_or(format!("no {kernel} in {usage}"))?;
    let count = rest.split_whitespace().find_map(|field| field.strip_prefix("REG:"));
    Ok(count.ok_or(format!("no registers in {usage}"))?.parse()?)
}

#[test]
#[ignore = "needs NVRTC and cuobjdump"]
fn scratch_leaves_registers_for_a_block_of_1024_threads() -> Result<()> {
    let _alone = alone();
    let usage =
        dump(concat!(include_str!("kernels.cu"), include_str!("features.cu")), "--dump-resource-usage")?;
    assert!(registers(&usage, "scratch")? <= 64, "{usage}");
    Ok(())
}

#[test]
#[ignore = "needs NVRTC and cuobjdump"]
fn the_checked_heap_leaves_registers_for_a_block_of_1024_threads() -> Result<()> {
    let _alone = alone();
    let source = include_str!("../debug/kernels.cu");
    let usage = dump_with(CompileOptions::new().checked(), source, "--dump-resource-usage")?;
    assert!(registers(&usage, "sum_vectors")? <= 64, "{usage}");
    Ok(())
}

/// The size of all `.text` sections, which includes the functions that the kernel calls.
fn code_bytes(statement: &str, sites: usize) -> Result<usize> {
    let mut bytes = 0;
    for line in dump(&source(statement, sites), "--dump-elf")?.lines() {
        if let [_index, _offset, size, _entry, _align, "PROGBITS", .., name] =
            line.split_whitespace().collect::<Vec<_>>()[..]
            && name.starts_with(".text.")
        {
            bytes += usize::from_str_radix(size, 16)?;
        }
    }
    if bytes == 0 { Err("cuobjdump listed no code".into()) } else { Ok(bytes) }
}

fn register_table() -> Result<String> {
    let ours = dump(OURS, "--dump-resource-usage")?;
    let baseline = dump(include_str!("../../benches/kernel_heap/bump.cu"), "--dump-resource-usage")?;
    let mut table = "| Kernel | With the heap | With the baseline's cursor |\n|---|---|---|\n".to_owned();
    for (label, kernel) in [
        ("`malloc` only", "allocate_all"),
        ("`free` only", "free_all"),
        ("churn: `malloc`, `realloc`, `free` and its own state", "churn"),
    ] {
        table +=
            &format!("| {label} | {} | {} |\n", registers(&ours, kernel)?, registers(&baseline, kernel)?);
    }
    Ok(table)
}

fn code_table() -> Result<String> {
    const FURTHER: usize = 4;
    let mut table = "| Call | First site, bytes of code | Each further site |\n|---|---|---|\n".to_owned();
    for (call, statement) in [
        ("malloc", "blocks[at] = heap.malloc(sizes[at]);"),
        ("free", "heap.free(blocks[at]);"),
        ("realloc", "blocks[at] = heap.realloc(blocks[at], sizes[at]);"),
    ] {
        let (none, one) = (code_bytes(statement, 0)?, code_bytes(statement, 1)?);
        let further = (code_bytes(statement, 1 + FURTHER)? - one) / FURTHER;
        table += &format!("| `{call}` | {} | {further} |\n", one - none);
    }
    Ok(table)
}

#[test]
#[ignore = "needs NVRTC and cuobjdump"]
fn the_published_registers_and_code_sizes_are_the_compilers() -> Result<()> {
    let _alone = alone();
    let page = fs::read_to_string("docs/benchmarks.md")?;
    let section = page.lines().skip_while(|&line| line != "### Registers").skip(1);
    let published = section.take_while(|line| !line.starts_with('#')).filter(|line| line.starts_with('|'));
    let tables = format!("{}\n{}", register_table()?, code_table()?);
    assert!(
        published.eq(tables.lines().filter(|line| !line.is_empty())),
        "the tables under \"### Registers\" in docs/benchmarks.md should be:\n\n{tables}"
    );
    Ok(())
}
