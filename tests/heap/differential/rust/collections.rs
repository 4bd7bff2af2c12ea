//! Collections, shared ownership, `dyn` and statics that hold pointers.

use alloc::{
    boxed::Box,
    collections::{BTreeMap, BinaryHeap, LinkedList, VecDeque},
    rc::Rc,
    sync::Arc,
    vec::Vec,
};
use core::{any::Any, cell::RefCell};

use super::{case::*, hashbrown::HashMap};

trait Step {
    fn after(&self, number: u64) -> u64;
}

impl Step for u8 {
    fn after(&self, number: u64) -> u64 {
        number.rotate_left((*self).into())
    }
}

impl Step for [u64; 3] {
    fn after(&self, number: u64) -> u64 {
        number ^ self[number as usize % 3]
    }
}

struct Link {
    name: &'static str,
    next: Option<&'static Link>,
    step: &'static (dyn Step + Sync),
    function: fn(u64) -> u64,
}

static LAST: Link = Link { name: "last", next: None, step: &7u8, function: u64::swap_bytes };
static FIRST: Link = Link { name: "first", next: Some(&LAST), step: &[1, 2, 3], function: u64::isqrt };
static PRIMES: [u16; 5] = [2, 3, 5, 7, 11];
static PARTS: [&[u16]; 3] = [&PRIMES, PRIMES.split_at(2).1, &[]];

#[derive(Clone, Copy, Hash)]
#[repr(align(64))]
struct Aligned(u8, u128);

#[inline(never)]
fn by_value(odd: [u8; 3], aligned: Aligned, wide: Option<i128>) -> (Option<i128>, Aligned, [u8; 3]) {
    (wide.map(|it| !it), Aligned(odd[2], aligned.1 ^ u128::from(aligned.0)), odd.map(u8::reverse_bits))
}

pub static CASES: &[&[Case]] = &[cases! {
    |s: Seed| {
        let mut map = BTreeMap::new();
        for number in s.up_to(300) {
            if number % 3 == 0 { map.remove(&(number as u8)); } else { map.insert(number as u8, number); }
        }
        (map.range(50..99).next_back().map(|(_, it)| *it), map.split_off(&128), map)
    };
    |s: Seed| s.up_to(100).map(|it| (it as u8, it)).collect::<BTreeMap<_, _>>();
    |s: Seed| s.up_to(100).map(|it| it as i16).collect::<BinaryHeap<_>>().into_sorted_vec();
    |s: Seed| {
        let mut queue = VecDeque::new();
        for number in s.up_to(100) {
            match number % 4 {
                0 => queue.push_front(number as u16),
                1 => queue.insert(queue.len() / 2, number as u16),
                2 => queue.push_back(number as u16),
                _ => drop(queue.remove(number as usize % 8)),
            }
        }
        Vec::from(queue)
    };
    |s: Seed| { let mut list: LinkedList<_> = s.up_to(20).collect(); (list.split_off(list.len() / 2), list) };
    |s: Seed| {
        let mut counts = HashMap::<u8, u32>::new();
        s.up_to(200).for_each(|number| *counts.entry(number as u8 % 64).or_default() += 1);
        counts.retain(|key, _| key % 3 != 0);
        (0..64).map(|key| counts.get(&key).copied()).collect::<Vec<_>>()
    };
    |s: Seed| {
        let cell = Rc::new(RefCell::new(0));
        let owners: Vec<_> = s.up_to(9).map(|it| (Rc::clone(&cell), it)).collect();
        owners.iter().for_each(|(owner, it)| *owner.borrow_mut() ^= it);
        (Rc::strong_count(&cell), Rc::downgrade(&cell).upgrade().map(|it| *it.borrow()))
    };
    |s: Seed| {
        let mut first: Arc<[u64]> = s.up_to(9).collect();
        let (second, weak) = (Arc::clone(&first), Arc::downgrade(&first));
        Arc::make_mut(&mut first).reverse();
        (first, weak.upgrade(), Arc::strong_count(&second))
    };
    |s: Seed| {
        let step = |it: u64| -> Box<dyn Step> { if it & 1 == 0 { Box::new(it as u8) } else { Box::new([it, 1, !it]) } };
        s.up_to(20).map(step).collect::<Vec<_>>().iter().fold(s.0, |number, step| step.after(number))
    };
    |a: u32| {
        let any: Box<dyn Any> = if a % 2 == 0 { Box::new(a) } else { Box::new(a as i8) };
        core::hint::black_box(any).downcast::<u32>().ok()
    };
    |a: u64| {
        let links = core::iter::successors(Some(core::hint::black_box(&FIRST)), |link| link.next);
        links.map(|link| (link.name, link.step.after((link.function)(a)))).collect::<Vec<_>>()
    };
    |n: u8| PARTS[usize::from(n) % 3];
    |a: u8, b: u128, c: i128| {
        let function = core::hint::black_box(by_value as fn(_, _, _) -> _);
        (function([a, 1, !a], Aligned(a, b), c.checked_neg()), by_value([2, a, a], Aligned(3, b), None))
    };
    |a: u8| { let place = Aligned(a, 0); core::hint::black_box(&raw const place).addr() % 64 };
}];
