//! Numbers to text, and back.

use alloc::{format, string::ToString};
use core::{net::Ipv6Addr, time::Duration};

use super::case::*;

pub static CASES: &[&[Case]] = &[cases! {
    |a: i8, b: u32, c: i64| format!("{a:+} {b:#010x} {c:>22} {a:#b} {b:o} {c:e}");
    |a: u128, b: i128| format!("{a} {b} {a:X}");
    |a: f64| format!("{a} {a:e} {a:?}");
    |a: f32| format!("{a} {a:E}");
    |a: f64, n: u8| format!("{a:*^30.0$} {a:.3e}", usize::from(n % 25));
    |a: u8, b: i16| format!("{:#?}", (Some(a), [b; 2], char::from(a), "\t"));
    |a: u64, b: u128| format!("{:.2?} {}", Duration::from_nanos(a), Ipv6Addr::from_bits(b));
    |a: i128| (a.to_string().parse::<i128>().ok(), a.to_string().parse::<u32>().ok());
    |a: u64| i64::from_str_radix(&a.to_string(), 11).ok();
    |a: u128, n: i16| format!("{a}.5e{}", n % 400).parse::<f64>().map(bits).ok();
    |a: f64| a.to_string().parse::<f32>().map(bits).ok();
    |a: f64| Duration::try_from_secs_f64(a).map(|it| (it, bits(it.as_secs_f32()))).ok();
}];
