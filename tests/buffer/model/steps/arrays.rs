//! One array on several streams: `split_across` and `share`.

use std::{ops::Range, sync::Arc};

use cuda_allocator::{
    CudaAlloc, DeviceArray, IntoDevice,
    collections::Vec as PoolVec,
    cudarc::driver::{CudaStream, PushKernelArg},
};

use super::{
    making::{arena_vec, handed_over, pinned_vec},
    uses::mix,
};
use crate::model::{
    buffers::{Effect, Kind, Part, Target},
    contract::{Outcome, compare, touch_on_cpu},
    driver::{ELEMENT, Element, Formula, gpu},
    rig::{Mix, Stream, no_array},
    world::World,
};

/// The model keeps a record for each stream's part, as if that were a buffer of its own.
struct Array {
    streams: Vec<Stream>,
    kind: Kind,
    address: usize,
    values: Vec<u32>,
    parts: Vec<Part>,
}

impl Array {
    fn new(world: &mut World<'_>, kind: Kind) -> Self {
        let (mut streams, len) = (world.streams.clone(), 8 + world.any_len());
        world.rng.shuffle(&mut streams);
        streams.truncate(world.rng.usize(2..4));
        Self { streams, kind, address: 0, values: world.any_values(len), parts: vec![] }
    }

    fn cudarc_streams(&self) -> Vec<Arc<CudaStream>> {
        self.streams.iter().map(|stream| Arc::clone(stream)).collect()
    }

    fn cut(&mut self, world: &mut World<'_>, ranges: impl Iterator<Item = Range<usize>>) {
        for (stream, range) in self.streams.iter().zip(ranges) {
            let addresses = self.address + range.start * ELEMENT..self.address + range.end * ELEMENT;
            let shadow = world.new_record(self.kind, stream.id, addresses, range.len());
            world.contract.took_memory(&shadow.borrow());
            self.parts.push(Part { shadow, range: 0..range.len() });
            self.parts.last().unwrap().set(&self.values[range]);
        }
        handed_over(world, self.kind, self.values.len(), &self.streams[0]);
        let homes: Vec<_> = self.streams.iter().map(|stream| stream.id).collect();
        world
            .contract
            .done(format!("spread {:?} at {:x} as {:?} over {homes:?}", self.kind, self.address, self.parts));
    }

    /// Joins the array or drops it.
    fn end<T, A: CudaAlloc>(
        self,
        world: &mut World<'_>,
        lent: T,
        join: impl FnOnce(T) -> cuda_allocator::Result<PoolVec<Element, A>>,
    ) -> Outcome {
        let homes: Vec<_> = self.streams.iter().map(|stream| stream.id).collect();
        if world.chance(70) {
            for Part { shadow, .. } in &self.parts {
                // The other parts' homes are streams that have used the array.
                let work = shadow.borrow().earlier_work(true);
                shadow.borrow_mut().uses.join(&work);
                world.contract.will_free(&shadow.borrow(), &homes);
            }
            world.contract.drop(format!("{:?}", self.parts), lent, &homes);
            return Ok(());
        }
        self.parts.iter().for_each(|part| world.contract.may_wait_for(&part.shadow.borrow(), true));
        let joined = join(lent)?;
        let mut rest = &joined[..];
        for part in &self.parts {
            touch_on_cpu(part, true);
            compare(part, rest.split_off(..part.range.len()).unwrap());
        }
        world.contract.done(format!("join {:?}", self.parts));
        Ok(())
    }
}

pub fn split_across(world: &mut World<'_>) -> Outcome {
    let kind = world.any_kind();
    let mut array = Array::new(world, kind);
    if kind == Kind::Arena {
        let Some(vec) = arena_vec(world, &array.values)? else { return Ok(()) };
        array.address = world.arena.device_address(vec.as_ptr())? as usize;
        use_shards(world, array, vec)
    } else {
        let Some(vec) = pinned_vec(world, &array.values)? else { return Ok(()) };
        array.address = world.pinned.device_address(vec.as_ptr())? as usize;
        use_shards(world, array, vec)
    }
}

fn use_shards<A: CudaAlloc>(world: &mut World<'_>, mut array: Array, vec: PoolVec<Element, A>) -> Outcome
where
    PoolVec<Element, A>: DeviceArray<Element = Element>,
{
    let mut shards = vec.split_across(&array.cudarc_streams())?;
    array.cut(world, shards.iter_mut().map(|shard| shard.range()));
    for _ in 0..world.rng.usize(1..5) {
        let index = world.rng.usize(..array.parts.len());
        let stream = if world.rng.bool() { array.streams[index].clone() } else { world.any_stream() };
        let effect = Effect::write(array.parts[index].clone(), Formula::Mix(world.rng.u32(..)));
        let mut shard = shards.iter_mut().nth(index).unwrap();
        mix(world.rig, &mut world.contract, &stream, effect, Some(Target::View(&mut shard)), None)?;
    }
    array.end(world, shards, |shards| shards.join())
}

/// A kernel on one of the array's own streams writes only that stream's part. One on another stream writes any part,
/// and is a use of them all.
pub fn share(world: &mut World<'_>) -> Outcome {
    let mut array = Array::new(world, Kind::Pinned);
    let Some(vec) = pinned_vec(world, &array.values)? else { return Ok(()) };
    array.address = world.pinned.device_address(vec.as_ptr())? as usize;
    let (shared, count, len) = (vec.share(&array.cudarc_streams())?, array.streams.len(), array.values.len());
    array.cut(world, (0..count).map(|index| index * len / count..(index + 1) * len / count));
    for _ in 0..world.rng.usize(1..6) {
        let (stream, salt) = (world.any_stream(), world.rng.u32(..));
        let own = array.streams.iter().position(|it| it.id == stream.id);
        let index = own.unwrap_or(world.rng.usize(..count));
        let (part, used) = (&array.parts[index], if own.is_some() { &[][..] } else { &array.parts });
        used.iter().for_each(|it| {
            world.contract.waits.may_follow(stream.id, &it.shadow.borrow().earlier_work(true))
        });
        let mix =
            Mix { skip: index * len / count, to_len: part.range.len(), from_len: 0, salt: salt as usize };
        let launch = || world.rig.launch(&stream, &mix, |launch| _ = launch.arg(&shared), no_array);
        world.contract.queue(
            "shared launch",
            stream.id,
            Effect::write(part.clone(), Formula::Mix(salt)),
            launch,
        )?;
        let end = gpu().clock(stream.id);
        used.iter().for_each(|it| it.shadow.borrow_mut().note_use(&end, true));
    }
    array.end(world, shared, |shared| shared.join())
}
