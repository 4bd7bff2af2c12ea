//! UTF-8, searching and case.

use alloc::{ffi::CString, string::String, vec::Vec};
use core::ffi::CStr;

use super::case::*;

fn text(seed: Seed) -> String {
    const PIECES: [&str; 12] = ["a", "ab", "aab", " ", "\n", "Z", "ß", "Σ", "İ", "日本", "🦀", "\u{a0}"];
    seed.up_to(60).map(|number| PIECES[number as usize % PIECES.len()]).collect()
}

/// Text in which a byte may be wrong.
fn damaged(seed: Seed, byte: u8) -> Vec<u8> {
    let mut bytes = text(seed).into_bytes();
    if let Some(place) = bytes.get_mut(seed.0 as usize >> 58) {
        *place = byte;
    }
    bytes
}

pub static CASES: &[&[Case]] = &[cases! {
    |s: Seed, n: u8| str::from_utf8(&damaged(s, n)).map(str::len).map_err(|it| (it.valid_up_to(), it.error_len()));
    |s: Seed, n: u8| String::from_utf8_lossy(&damaged(s, n)).into_owned();
    |s: Seed| (text(s).chars().count(), text(s).chars().rev().collect::<String>(), text(s).is_ascii());
    |s: Seed| String::from_utf16(&text(s).encode_utf16().collect::<Vec<_>>()).ok();
    |s: Seed| (text(s).find("aab"), text(s).rfind("ba"), text(s).find('🦀'), text(s).contains("Σa"));
    |s: Seed| text(s).replace("ab", "é");
    |s: Seed| (text(s).split_whitespace().collect::<Vec<_>>().join("-"), text(s).lines().count(), text(s).trim().len());
    |s: Seed| (text(s).to_lowercase(), text(s).to_uppercase(), text(s).to_ascii_uppercase());
    |s: Seed, t: Seed| (text(s).cmp(&text(t)), text(s).eq_ignore_ascii_case(&text(t)));
    |s: Seed| text(s).escape_debug().collect::<String>();
    |n: u32| char::from_u32(n % 0x2_0000).map(|it| (it.is_alphabetic(), it.is_numeric(), it.to_digit(36), it.len_utf8()));
    |s: Seed| {
        let owned = CString::new(text(s)).unwrap();
        // SAFETY: the string is alive, and ends with a NUL.
        unsafe { CStr::from_ptr(core::hint::black_box(owned.as_ptr())) }.count_bytes()
    };
}];
