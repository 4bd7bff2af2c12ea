//! What the host does with a table that the GPU has.

use cuda_allocator::{
    CudaAlloc, DeviceArenaAlloc, Error, Graph, IntoDevice, KernelTable, ManagedAlloc, PinnedAlloc, Result,
    cudarc::driver::PushKernelArg,
};

use super::rig::*;

#[test]
#[ignore = "needs a GPU"]
fn it_lives_and_grows_in_each_memory() -> Result<()> {
    fn test(rig: &Rig, alloc: impl CudaAlloc) -> Result<()> {
        let mut table = KernelTable::<u64, u64, _>::with_capacity(alloc.clone(), 0)?;
        entries(0..1000).into_iter().try_for_each(|(key, value)| table.insert(key, value).map(drop))?;
        let mut table = table.into_device(&rig.stream)?;
        table.reserve(19_000)?;
        assert_eq!(count(&rig.apply(&mut table, each(INSERT, 0..20_000))?, ADDED), 19_000);
        assert_eq!(count(&rig.apply(&mut table, each(ERASE, 0..500))?, PRESENT), 500);
        assert_eq!((table.count()?, table.failures()?), (19_500, 0));
        assert!(sorted(table.into_host()?.iter()) == sorted(entries(500..20_000)));
        alloc.trim();
        assert_eq!((alloc.stats().reserved, alloc.last_error()), (0, None));
        Ok(())
    }
    let rig = Rig::new()?;
    test(&rig, &rig.arena)?;
    test(&rig, PinnedAlloc::new(rig.device)?)?;
    test(&rig, ManagedAlloc::builder(rig.device).limit(64 << 20).build()?)
}

#[test]
#[ignore = "needs a GPU"]
fn a_refused_growth_leaves_it_whole_and_a_tight_one_settles_for_less() -> Result<()> {
    let rig = Rig::new()?;
    let arena = DeviceArenaAlloc::builder(rig.device).limit(16 << 20).build()?;
    let mut table = Table::<u64, u64>::with_capacity(arena, 300_000, &rig.stream)?;
    rig.apply(&mut table, each(INSERT, 0..300_000))?;
    assert!(table.reserve(1_000_000).unwrap_err().is_out_of_memory());
    assert!(matches!(table.reserve(usize::MAX), Err(Error::TableTooLarge { .. })));
    table.reserve(10_000)?;
    assert!((310_000..600_000).contains(&table.capacity()));
    assert!(rig.visit(&mut table)? == sorted(entries(0..300_000)));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_clears_and_fills_it_and_keeps_it_from_moving() -> Result<()> {
    let rig = Rig::new()?;
    let (mut set, len, kernel) = (rig.table::<u128, ()>(1000)?, 2000usize, rig.kernel("add_to_set"));
    let mut added = cuda_allocator::OnDevice::from_slice(&rig.arena, &[0u64], &rig.stream)?;
    // SAFETY: the arguments match the kernel's, which outlives the graph.
    let (mut graph, ()) = unsafe {
        Graph::capture(&rig.stream, || {
            set.clear()?;
            let refusals = [set.count().err(), set.failures().err(), set.on_streams(&[], drop).err()];
            assert!(refusals.iter().all(|refusal| matches!(refusal, Some(Error::Capturing { .. }))));
            rig.stream.launch_builder(&kernel).arg(&mut set).arg(&mut added).arg(&len).launch(grid(len))?;
            Ok::<_, Error>(())
        })
    }?;
    graph.launch()?;
    graph.launch()?;
    assert_eq!((added.to_vec()?[0], set.count()?), (2000, 1000));
    assert!(matches!(set.reserve(1000), Err(Error::HeldByGraph { .. })));
    drop(graph);
    set.reserve(1000)?;
    assert_eq!(set.into_host()?.len(), 1000);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn damage_is_an_error_and_clearing_mends_it() -> Result<()> {
    let rig = Rig::new()?;
    let (mut table, kernel) = (rig.table::<u64, u64>(1)?, rig.kernel("damage"));
    // SAFETY: the kernel writes one word of the table.
    unsafe { rig.stream.launch_builder(&kernel).arg(&mut table).launch(grid(1)) }?;
    assert_eq!(count(&rig.apply(&mut table, each(INSERT, 0..200))?, FULL), 200);
    assert!(matches!(table.failures(), Err(Error::TableDamaged { .. })));
    table.clear()?;
    assert_eq!((count(&rig.apply(&mut table, each(INSERT, 0..5))?, ADDED), table.failures()?), (5, 0));
    Ok(())
}
