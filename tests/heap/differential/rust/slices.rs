//! Sorting, searching and moving elements.

use alloc::vec::Vec;

use super::case::*;

fn bytes(seed: Seed) -> Vec<u8> {
    seed.up_to(200).map(|number| number as u8 % 3 * 127).collect()
}

fn words(seed: Seed) -> Vec<u64> {
    seed.up_to(150).map(|number| number >> (number % 64)).collect()
}

fn changed<T>(mut elements: Vec<T>, change: impl FnOnce(&mut Vec<T>)) -> Vec<T> {
    change(&mut elements);
    elements
}

fn within<T>(elements: &[T], place: u8) -> usize {
    usize::from(place) % (elements.len() + 1)
}

pub static CASES: &[&[Case]] = &[cases! {
    |a: u64, b: u64| {
        let (pair, is_less) = (core::hint::black_box([a, b]), a < b);
        let last = pair.as_ptr().wrapping_add(1);
        // SAFETY: both places are in the pair.
        unsafe { (*last.wrapping_sub(!is_less as usize), *last.wrapping_sub(is_less as usize)) }
    };
    |s: Seed| changed(words(s), |v| v.sort());
    |s: Seed| changed(words(s), |v| v.sort_unstable());
    |s: Seed| changed(bytes(s).into_iter().zip(0u16..).collect(), |v| v.sort_by_key(|pair| pair.0));
    |s: Seed, n: u8| {
        let mut v = words(s);
        let place = within(&v, n);
        v.push(0);
        *v.select_nth_unstable(place).1
    };
    |s: Seed, n: u16| {
        let v: Vec<u64> = s.up_to(99).zip(0..).map(|(number, index)| index * 700 + number % 700).collect();
        (v.binary_search(&n.into()), v.partition_point(|&it| it < n.into()), v.is_sorted())
    };
    |s: Seed, m: u8, n: u8| {
        let v = bytes(s);
        let (a, b) = (&v[within(&v, m)..], &v[within(&v, n)..]);
        (a.cmp(b), a == b, a.starts_with(&b[..b.len().min(3)]), a.ends_with(b), a.contains(&m))
    };
    |s: Seed, m: u8, n: u8| changed(bytes(s), |v| {
        let (from, to) = (within(v, m), within(v, n));
        let len = v.len() - from.max(to);
        v.copy_within(from..from + len, to);
    });
    |s: Seed, m: u8, n: u8| changed(words(s), |v| {
        let (from, to) = (within(v, m), within(v, n));
        let len = v.len() - from.max(to);
        v.copy_within(from..from + len, to);
    });
    |s: Seed, n: u8| changed(bytes(s), |v| { let by = within(v, n); v.rotate_left(by) });
    |s: Seed, n: u8| changed(words(s), |v| { let by = within(v, n); v.rotate_right(by) });
    |s: Seed, n: u8| changed(bytes(s), |v| { let at = within(v, n); v[at..].reverse(); v[..at].fill(n) });
    |s: Seed, n: u8| changed(bytes(s), |v| { v.dedup(); v.insert(within(v, n), n); v.retain(|&it| it != 0) });
    |s: Seed, n: u8| changed(words(s), |v| { let at = within(v, n); v.splice(at / 2..at, s.up_to(9)); });
    |s: Seed| bytes(s).split(|&it| it == 0).map(|part| part.repeat(2)).collect::<Vec<_>>().join(&9);
    |s: Seed| bytes(s).windows(4).map(|it| u32::from_be_bytes(it.try_into().unwrap())).max();
    |s: Seed| words(s).chunks(3).rev().step_by(2).flatten().fold(0u128, |sum, &it| sum.rotate_left(9) ^ u128::from(it));
    |s: Seed, n: u8| {
        let mut square = [[0u16; 7]; 9];
        square.as_flattened_mut().iter_mut().zip(s.numbers()).for_each(|(cell, it)| *cell = it as u16);
        square.swap(usize::from(n) % 9, usize::from(n) / 29);
        square
    };
}];
