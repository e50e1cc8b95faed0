//! The rules for a `Shm`.

use std::io;

use oxccl_abi::{Handle, PluginBox, RegionBox, ShmBox};

use super::{MappedRegion, Mapper};
use crate::{
    rule::Rule,
    worker::{TestContext, Watched, attempt, call, ensure},
};

pub(crate) const RULES: &[Rule] = &[
    Rule::single(
        "shm.create",
        |p| super::fresh(p, &*start(p)),
        "a new segment is whole pages of zeros",
    )
    .basic(),
    Rule::paired(
        "shm.share",
        |p| super::share(p, &*start(p)),
        "two processes see each other's writes",
    )
    .basic(),
    Rule::single("shm.lazy", lazy, "untouched pages take no memory"),
    Rule::paired("shm.keep", keep, "a segment keeps its contents when its creator drops it"),
    Rule::paired(
        "shm.cleanup",
        |p| super::cleanup(p, &*start(p)),
        "a segment ends with its last user",
    ),
    Rule::paired(
        "shm.leaks",
        |p| super::leaks(p, &*start(p)),
        "a dropped segment leaves nothing behind",
    ),
];

fn start(context: &TestContext) -> Watched<ShmBox> {
    context.start(PluginBox::shm)
}

impl Mapper for ShmBox {
    fn make(&self, size: usize) -> MappedRegion {
        MappedRegion::new(call("create", || self.create(size)), size)
    }

    fn try_map(&self, handle: &Handle) -> Result<RegionBox, String> {
        attempt("attach", || self.attach(handle))
    }
}

fn lazy(context: &TestContext) {
    const SIZE: usize = 32 << 20;
    let shm = start(context);
    let segment = shm.make(SIZE);
    let mut pages = vec![0u8; SIZE / rustix::param::page_size()];
    // SAFETY: `pages` has one byte for each page of the range.
    let status = unsafe { libc::mincore(segment.0.address().cast(), SIZE, pages.as_mut_ptr()) };
    ensure!(status == 0, "cannot ask which pages are in memory: {}", io::Error::last_os_error());
    let resident = pages.iter().filter(|&page| page & 1 == 1).count();
    let all = pages.len();
    ensure!(resident < all / 2, "{resident} of a new segment's {all} pages are in memory");
}

fn keep(context: &TestContext) {
    const SIZE: usize = 70_001;
    let shm = start(context);
    let (own, mut theirs) = shm.pair(context, SIZE, 0);
    drop(own);
    context.barrier();
    theirs.ensure_pattern(SIZE, 1 - context.side, "it changed when its creator dropped it");
    context.kill_second();
    theirs.ensure_pattern(SIZE, 1, "it changed when its creator was killed");
}
