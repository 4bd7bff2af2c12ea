//! What the benchmarks share. Each includes this module by `#[path]`.

#![allow(dead_code, reason = "each benchmark uses only some of it")]

pub mod driver_pool;
pub mod timing;

pub type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// The command line without its flags, since `cargo bench` adds `--bench`.
pub fn arguments() -> Vec<String> {
    std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect()
}

/// The parts of a benchmark that the command line names, or all of them if it names none. They keep their order.
pub fn chosen<Part: Copy>(parts: &[(&'static str, Part)]) -> Result<Vec<(&'static str, Part)>> {
    let (asked, known) = (arguments(), Vec::from_iter(parts.iter().map(|&(name, _)| name)));
    if let Some(unknown) = asked.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(format!("there is no part `{unknown}`; choose from {}", known.join(", ")).into());
    }
    let is_chosen = |part: &str| asked.is_empty() || asked.iter().any(|name| name == part);
    Ok(parts.iter().copied().filter(|(name, _)| is_chosen(name)).collect())
}

/// MurmurHash3's finaliser: random-looking, and one to one.
pub fn scrambled(x: u64) -> u64 {
    let x = (x ^ (x >> 33)).wrapping_mul(0xff51_afd7_ed55_8ccd);
    let x = (x ^ (x >> 33)).wrapping_mul(0xc4ce_b9fe_1a85_ec53);
    x ^ (x >> 33)
}
