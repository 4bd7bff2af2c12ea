//! The job that both the CPU and the GPU run, and its inputs. It needs only `alloc` and serde_json.

use alloc::{format, string::String, vec::Vec};

use serde_json::Value;

/// Parses a document into a tree and hashes all of it. For a malformed one, it gives the column of the error.
pub fn checksum(document: &[u8]) -> u64 {
    serde_json::from_slice(document).map_or_else(|error| error.column() as u64, |value| hash_value(1, &value))
}

fn hash_value(hash: u64, value: &Value) -> u64 {
    match value {
        Value::Null => fnv(hash, b"n"),
        Value::Bool(flag) => fnv(hash, &[*flag as u8]),
        Value::Number(number) => fnv(hash, &number.as_f64().unwrap().to_bits().to_le_bytes()),
        Value::String(text) => fnv(hash, text.as_bytes()),
        Value::Array(items) => items.iter().fold(hash, hash_value),
        Value::Object(fields) => {
            fields.iter().fold(hash, |hash, (key, value)| hash_value(fnv(hash, key.as_bytes()), value))
        }
    }
}

fn fnv(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, &byte| (hash ^ byte as u64).wrapping_mul(0x100_0000_01b3))
}

/// An order with a user, tags and items. A million take 173 MB, and one in a thousand is cut short.
pub fn document(id: u64) -> Vec<u8> {
    let random = |k: u64| mix(id * 32 + k);
    let tag = |k| format!("\"{}\"", word(random(k + 1) % 999));
    let item = |k| {
        let (sku, units, cents) = (random(k + 9) % 100_000, random(k + 13) % 500, random(k + 17) % 100);
        format!(r#"{{"sku":{sku},"price":{units}.{cents:02}}}"#)
    };
    let tags = (0..random(0) % 6).map(tag).collect::<Vec<_>>().join(",");
    let items = (0..random(8) % 4).map(item).collect::<Vec<_>>().join(",");
    let user = format!(r#"{{"name":"{}","ok":{}}}"#, word(random(22) % 99_999), random(23) % 2 == 0);
    let mut text = format!(r#"{{"id":{id},"user":{user},"tags":[{tags}],"items":[{items}]}}"#).into_bytes();
    if id % 1000 == 999 {
        text.truncate(text.len() / 2);
    }
    text
}

fn word(id: u64) -> String {
    (0..3 + mix(id) % 30).map(|place| (b'a' + (mix(id * 64 + place) % 26) as u8) as char).collect()
}

/// SplitMix64's output for a state.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}
