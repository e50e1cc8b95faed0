//! Implements the stable ABI's traits for a plugin's [`Algorithm`], [`Shm`] and [`P2p`].

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{ROption, RStr},
};
use oxccl_abi::{self as abi, AlgorithmBox, Outcome, Plan, RegionBox};

use super::PanicGuard;
use crate::{
    Algorithm, Builder, Call, Collective, DataType, Facts, Handle, P2p, ReduceOp, Region, Shm,
};

struct NamedAlgorithm {
    name: &'static str,
    algorithm: PanicGuard<Box<dyn Algorithm>>,
}

pub(super) fn algorithm(plugin: &'static str, algorithm: Box<dyn Algorithm>) -> AlgorithmBox {
    let named =
        NamedAlgorithm { name: algorithm.name(), algorithm: PanicGuard::new(plugin, algorithm) };
    AlgorithmBox::from_value(named, TD_Opaque)
}

impl NamedAlgorithm {
    fn cost_if_offered(
        &self,
        call: &Call<'_>,
        cost: impl FnOnce(&dyn Algorithm) -> Option<f64>,
    ) -> Outcome<ROption<f64>> {
        // Decline values that a later release added. They may need steps that this builder cannot
        // write.
        let is_known = Collective::ALL.contains(&call.collective)
            && DataType::ALL.contains(&call.data_type)
            && ReduceOp::ALL.contains(&call.op);
        self.algorithm.with(|algorithm| {
            let is_offered = is_known && (!call.collective.is_scan() || algorithm.supports_scans());
            Ok(is_offered.then(|| cost(&**algorithm)).flatten().into())
        })
    }

    fn build(
        &self,
        mut builder: Builder<'_>,
        plan: impl FnOnce(&dyn Algorithm, &mut Builder<'_>),
    ) -> Outcome<Plan> {
        self.algorithm.with(|algorithm| {
            plan(&**algorithm, &mut builder);
            Ok(builder.build())
        })
    }
}

impl abi::Algorithm for NamedAlgorithm {
    fn name(&self) -> RStr<'_> {
        self.name.into()
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Outcome<ROption<f64>> {
        self.cost_if_offered(call, |algorithm| algorithm.cost(call, facts))
    }

    fn keeps_order(&self, call: &Call<'_>, facts: &Facts<'_>) -> Outcome<bool> {
        self.algorithm.with(|algorithm| Ok(algorithm.keeps_order(call, facts)))
    }

    fn plan(&self, call: &Call<'_>, facts: &Facts<'_>, rank: usize) -> Outcome<Plan> {
        self.build(Builder::new(call, facts, rank), |algorithm, plan| algorithm.plan(plan))
    }

    fn level_cost(
        &self,
        call: &Call<'_>,
        [facts, domains]: &[Facts<'_>; 2],
    ) -> Outcome<ROption<f64>> {
        self.cost_if_offered(call, |algorithm| algorithm.cost_with_domains(call, facts, domains))
    }

    fn level_plan(
        &self,
        call: &Call<'_>,
        [facts, domains]: &[Facts<'_>; 2],
        rank: usize,
    ) -> Outcome<Plan> {
        self.build(Builder::new(call, facts, rank), |algorithm, plan| {
            algorithm.plan_with_domains(plan, domains)
        })
    }

    fn ranks_on_network(&self, call: &Call<'_>, facts: &Facts<'_>) -> Outcome<usize> {
        self.algorithm.with(|algorithm| Ok(algorithm.ranks_on_network(call, facts)))
    }
}

/// A region with its properties, which were read once while catching panics.
struct MappedRegion {
    address: usize,
    size: usize,
    handle: Handle,
    _region: PanicGuard<Box<dyn Region>>,
}

fn region(plugin: &'static str, region: Box<dyn Region>) -> RegionBox {
    let address = region.address() as usize;
    let size = region.size();
    let handle = region.handle();
    let mapped = MappedRegion { address, size, handle, _region: PanicGuard::new(plugin, region) };
    RegionBox::from_value(mapped, TD_Opaque)
}

impl abi::Region for MappedRegion {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    fn size(&self) -> usize {
        self.size
    }

    fn handle(&self) -> Handle {
        self.handle
    }
}

impl abi::Shm for PanicGuard<Box<dyn Shm>> {
    fn create(&self, size: usize) -> Outcome<RegionBox> {
        self.with(|shm| Ok(region(self.plugin, shm.create(size)?)))
    }

    fn attach(&self, handle: &Handle) -> Outcome<RegionBox> {
        self.with(|shm| Ok(region(self.plugin, shm.attach(handle)?)))
    }
}

impl abi::P2p for PanicGuard<Box<dyn P2p>> {
    fn allocate(&self, size: usize) -> Outcome<RegionBox> {
        self.with(|p2p| Ok(region(self.plugin, p2p.allocate(size)?)))
    }

    fn map(&self, handle: &Handle) -> Outcome<RegionBox> {
        self.with(|p2p| Ok(region(self.plugin, p2p.map(handle)?)))
    }

    fn export(&self, address: usize, size: usize) -> Outcome<Handle> {
        self.with(|p2p| p2p.export(address, size))
    }

    unsafe fn read(&self, from: &Handle, offset: usize, to: *mut u8, size: usize) -> Outcome<()> {
        // SAFETY: the caller promises that `to` is valid for writing `size` bytes.
        let target = unsafe { std::slice::from_raw_parts_mut(to, size) };
        self.with(|p2p| p2p.read(from, offset, target))
    }

    unsafe fn unshare(&self, address: usize, size: usize) -> Outcome<()> {
        // SAFETY: the two traits ask the same of their callers.
        self.with(|p2p| unsafe { p2p.unshare(address, size) })
    }
}
