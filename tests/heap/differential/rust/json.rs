//! The crate miniserde, which calls through `dyn` at every step.

use alloc::format;

use miniserde::json::{self, Value};

use super::case::*;

pub static CASES: &[&[Case]] = &[cases! {
    |a: i64, b: f64, n: u16| {
        let text = format!(r#"{{"b": [{a}, {{"c": {}e{}}}, null], "a": "\u{n:04x}\n"}}"#, b as i32, n % 330);
        json::from_str::<Value>(&text).ok().map(|value| json::to_string(&value))
    };
}];
