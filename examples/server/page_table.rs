//! The engine on this crate's buffers. The arena keeps the limit, and the graphs keep what they use.

use std::{ops::Range, sync::Arc};

use cuda_allocator::{
    DeviceArenaAlloc, DeviceVec, Graph, PageTable, PinnedAlloc,
    cudarc::driver::{CudaStream, PushKernelArg},
    without_waiting,
};

use crate::{
    Result,
    model::{Job, Kernels, PAGE_LEN, WIDTH, blocks},
    scheduler::{Engine, MAX_BATCH, SLOTS},
};

/// What all threads share. Only `pages` has a limit.
pub struct Memory {
    pub pages: DeviceArenaAlloc,
    pub workspace: DeviceArenaAlloc,
    pub pinned: PinnedAlloc,
}

pub struct OnPageTable<'a> {
    memory: &'a Memory,
    table: PageTable<u32>,
    jobs: DeviceVec<Job>,
    tokens: DeviceVec<u32>,
    graphs: Vec<Graph>,
}

impl<'a> OnPageTable<'a> {
    pub fn new(memory: &'a Memory, kernels: &'a Kernels, stream: &Arc<CudaStream>) -> Result<Self> {
        let workspace = &memory.workspace;
        let mut table = PageTable::new(workspace.clone(), SLOTS, stream)?;
        let jobs = DeviceVec::zeroed(workspace.clone(), MAX_BATCH, stream)?;
        let mut tokens = DeviceVec::zeroed(workspace.clone(), MAX_BATCH, stream)?;
        // SAFETY: the arguments match the kernels', which outlive the graphs. `embed` writes all of `hidden`, and
        // the scheduler gives each job its pages before a step.
        let capture = |batch| unsafe {
            let (graph, ()) = Graph::capture(stream, || -> Result<()> {
                let (mut hidden, grid) =
                    (DeviceVec::<u32, _>::uninit(workspace, batch * WIDTH, stream)?, blocks(batch));
                stream.launch_builder(&kernels.embed).arg(&mut hidden).arg(&jobs).launch(grid)?;
                stream
                    .launch_builder(&kernels.append)
                    .arg(&mut table)
                    .arg(&hidden)
                    .arg(&jobs)
                    .launch(grid)?;
                stream
                    .launch_builder(&kernels.attend)
                    .arg(&mut tokens)
                    .arg(&table)
                    .arg(&jobs)
                    .launch(grid)?;
                Ok(())
            })?;
            Ok(graph)
        };
        let graphs = (1..=MAX_BATCH).map(capture).collect::<Result<_>>()?;
        Ok(Self { memory, table, jobs, tokens, graphs })
    }
}

impl<'a> Engine for OnPageTable<'a> {
    type Saved = DeviceVec<u32, &'a PinnedAlloc>;

    fn fill(&mut self, slots: Range<usize>, saved: &mut Vec<Self::Saved>) -> Result<bool> {
        let page = |_| DeviceVec::zeroed(self.memory.pages.clone(), PAGE_LEN, self.table.stream());
        let mut pages = match without_waiting(|| slots.clone().map(page).collect::<Result<Vec<_>, _>>()) {
            Err(error) if error.is_out_of_memory() => return Ok(false),
            pages => pages?,
        };
        pages.iter_mut().zip(saved.drain(..)).try_for_each(|(page, saved)| page.copy_from(&saved))?;
        self.table.insert_many(slots.zip(pages))?;
        Ok(true)
    }

    fn free(&mut self, slots: Range<usize>) -> Result<()> {
        self.table.remove_many(slots)?;
        Ok(())
    }

    fn evict(&mut self, slots: Range<usize>) -> Result<Vec<Self::Saved>> {
        let save = |page: DeviceVec<u32>| {
            // SAFETY: the copy writes every element.
            let mut saved = unsafe { DeviceVec::uninit(&self.memory.pinned, PAGE_LEN, page.stream()) }?;
            saved.copy_from(&page)?;
            Ok(saved) // the page's memory is reused only after the copy
        };
        self.table.remove_many(slots)?.into_iter().map(save).collect()
    }

    fn step(&mut self, jobs: &[Job]) -> Result<Vec<u32>> {
        self.jobs.slice_mut(..jobs.len())?.upload(jobs)?;
        self.graphs[jobs.len() - 1].launch()?;
        Ok(self.tokens.slice(..jobs.len())?.to_vec()?)
    }
}
