//! The reliable queue pairs of one connection.

use std::{
    ffi::c_int,
    io, mem,
    os::fd::{BorrowedFd, RawFd},
    ptr,
    sync::Arc,
};

use oxccl_sdk::{Error, MemoryKind, Result};
use rdma_sys::{ibv_qp_attr_mask as Mask, *};

use super::{Domain, Owned, checked};
use crate::{
    advice,
    channel::{OFFERED, SLOTS},
    options::Options,
    port::Port,
    queues::{Access, Action, Completion, Limits, Memory, Queues, Region, Span, Work},
};

/// The most work that a lane holds, where the adapter allows as much.
const DEPTH: u32 = 64;

/// The sizes to ask for inline, best first: an adapter tells its limit only by refusing.
const INLINE: [u32; 3] = [220, 64, 0];

pub(crate) struct QueuePairs {
    // In the order in which they must be destroyed.
    pairs: Vec<Owned<ibv_qp>>,
    completions: Owned<ibv_cq>,
    events: Owned<ibv_comp_channel>,
    domain: Arc<Domain>,
    limits: Limits,
    own: Port,
    options: Options,
}

fn unmade(what: &'static str) -> impl Fn(io::Error) -> Error {
    move |error| advice::unpinned(what, MemoryKind::HOST, &error)
}

fn segment(span: Span) -> ibv_sge {
    ibv_sge { addr: span.address, length: span.size, lkey: span.key }
}

impl QueuePairs {
    /// Makes `options.lanes` of them on the port `own`, which take receives, to connect to `peer`.
    pub(crate) fn new(
        domain: Arc<Domain>,
        own: Port,
        peer: &Port,
        options: Options,
    ) -> Result<Self> {
        let (adapter, lanes) = (&domain.adapter, options.lanes);
        let depth = DEPTH.min(adapter.attributes.max_qp_wr as u32);
        // All work completes at once when a lane fails, and one lane more may loop back.
        let capacity = (lanes + 1) * (depth as usize + OFFERED) + SLOTS;
        let context = adapter.context.raw();
        // SAFETY: each is made from live objects that are dropped later.
        let (events, completions) = unsafe {
            let events = Owned::new(ibv_create_comp_channel(context), ibv_destroy_comp_channel)
                .map_err(unmade("make a completion channel"))?;
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*events.raw()).fd), true)?;
            let queue = ibv_create_cq(context, capacity as c_int, ptr::null_mut(), events.raw(), 0);
            let queue = Owned::new(queue, ibv_destroy_cq);
            (events, queue.map_err(unmade("make a completion queue"))?)
        };
        let largest = own.largest.min(peer.largest).get() as usize;
        let limits = Limits { lanes, depth: depth.into(), inline: 0, largest };
        let mut made =
            Self { pairs: Vec::new(), completions, events, domain, limits, own, options };

        let write = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let first = |inline| made.add(SLOTS, inline, write).map(|()| inline as usize);
        let mut attempts = INLINE.into_iter().map(first);
        let best = attempts.next().expect("there are sizes");
        let inline = if best.is_ok() { best } else { attempts.find(Result::is_ok).unwrap_or(best) };
        made.limits.inline = inline?;
        (1..lanes).try_for_each(|_| made.add(OFFERED, 0, write))?;
        Ok(made)
    }

    /// Adds a queue pair whose peer may do what `access` says.
    fn add(&mut self, receives: usize, inline: u32, access: ibv_access_flags) -> Result<()> {
        // SAFETY: zero is valid in each field.
        let (mut shape, mut state): (ibv_qp_init_attr, ibv_qp_attr) = unsafe { mem::zeroed() };
        (shape.send_cq, shape.recv_cq) = (self.completions.raw(), self.completions.raw());
        shape.qp_type = ibv_qp_type::IBV_QPT_RC;
        shape.cap = ibv_qp_cap {
            max_send_wr: self.limits.depth as u32,
            max_recv_wr: receives as u32,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: inline,
        };
        let domain = self.domain.protection.raw();
        // SAFETY: the domain and the completion queue are dropped later.
        let pair = unsafe { Owned::new(ibv_create_qp(domain, &mut shape), ibv_destroy_qp) }
            .map_err(unmade("make a queue pair"))?;
        state.qp_state = ibv_qp_state::IBV_QPS_INIT;
        (state.port_num, state.qp_access_flags) = (self.own.number, access.0);
        let fields = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        modify(&pair, state, fields)?;
        self.pairs.push(pair);
        Ok(())
    }

    pub(crate) fn numbers(&self) -> Vec<u32> {
        // SAFETY: the queue pairs are live.
        self.pairs.iter().map(|pair| unsafe { (*pair.raw()).qp_num }).collect()
    }

    /// Connects each to the queue pair of `peer` that has the next of `numbers`. Both ends number
    /// their packets from `sequence`, which sets them apart from those of earlier connections.
    pub(crate) fn connect(&self, peer: &Port, numbers: &[u32], sequence: u32) -> Result<()> {
        if numbers.len() != self.pairs.len() {
            return Err(Error::new("the peer made a different number of queue pairs"));
        }
        let join = |(lane, &number)| self.join(lane, peer, number, sequence & 0xff_ffff);
        numbers.iter().enumerate().try_for_each(join)
    }

    fn join(&self, lane: usize, peer: &Port, number: u32, sequence: u32) -> Result<()> {
        let (route, options) = (self.own.route(peer)?, &self.options);
        // SAFETY: zero is valid in each field.
        let (mut receiving, mut sending): (ibv_qp_attr, ibv_qp_attr) = unsafe { mem::zeroed() };
        receiving.qp_state = ibv_qp_state::IBV_QPS_RTR;
        receiving.path_mtu = self.own.mtu.min(peer.mtu);
        (receiving.dest_qp_num, receiving.rq_psn) = (number, sequence);
        (receiving.max_dest_rd_atomic, receiving.min_rnr_timer) = (1, 12);
        let path = &mut receiving.ah_attr;
        (path.dlid, path.sl, path.port_num) = (route.lid, options.service_level, self.own.number);
        if route.by_gid {
            path.is_global = 1;
            path.grh = ibv_global_route {
                dgid: ibv_gid { raw: peer.gid.address.octets() },
                flow_label: 0,
                sgid_index: self.own.gid.index,
                hop_limit: u8::MAX,
                traffic_class: options.traffic_class,
            };
        }
        let fields = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        modify(&self.pairs[lane], receiving, fields).map_err(|error| {
            Error::new(format!("{error}. Check that this port has a route to the peer's address"))
        })?;

        sending.qp_state = ibv_qp_state::IBV_QPS_RTS;
        (sending.sq_psn, sending.timeout) = (sequence, options.timeout);
        sending.retry_cnt = options.retries.min(self.domain.adapter.most_retries());
        (sending.rnr_retry, sending.max_rd_atomic) = (7, 1);
        let fields = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        modify(&self.pairs[lane], sending, fields)
    }

    /// A descriptor that is not readable until the next completion is queued.
    pub(crate) fn arm(&mut self) -> Result<RawFd> {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both objects are live, and each event is acknowledged, as destroying requires.
        unsafe {
            while ibv_get_cq_event(self.events.raw(), &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
            checked(ibv_req_notify_cq(self.completions.raw(), 0))?;
            Ok((*self.events.raw()).fd)
        }
    }

    /// Whether they belong to the process that this one was forked from.
    pub(crate) fn are_inherited(&self) -> bool {
        self.completions.is_inherited()
    }
}

/// Takes a queue pair to its next state.
fn modify(pair: &Owned<ibv_qp>, mut state: ibv_qp_attr, fields: Mask) -> Result<()> {
    let fields = (fields | Mask::IBV_QP_STATE).0 as c_int;
    // SAFETY: the queue pair is live, and the call only reads the attributes.
    checked(unsafe { ibv_modify_qp(pair.raw(), &mut state, fields) })
        .map_err(|error| Error::new(format!("cannot set up a queue pair: {error}")))
}

impl Queues for QueuePairs {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn pin(&self, memory: &Memory, access: Access) -> Result<Arc<Region>> {
        self.domain.pin(memory, access)
    }

    fn add_loopback(&mut self) -> Result<()> {
        use ibv_access_flags as Flags;
        let lane = self.pairs.len();
        self.add(1, 0, Flags::IBV_ACCESS_REMOTE_WRITE | Flags::IBV_ACCESS_REMOTE_READ)?;
        self.join(lane, &self.own, self.numbers()[lane], 0)
    }

    unsafe fn post(&mut self, lane: usize, work: Work) -> Result<()> {
        use ibv_wr_opcode::*;
        let (opcode, remote, note) = match work.action {
            Action::Send { note, .. } => (IBV_WR_SEND_WITH_IMM, Span::default(), note),
            Action::Write { to, note: Some(note) } => (IBV_WR_RDMA_WRITE_WITH_IMM, to, note),
            Action::Write { to, note: None } => (IBV_WR_RDMA_WRITE, to, 0),
            Action::Read { from } => (IBV_WR_RDMA_READ, from, 0),
        };
        let mut local = segment(work.local);
        // SAFETY: zero is valid in each field.
        let mut request: ibv_send_wr = unsafe { mem::zeroed() };
        (request.wr_id, request.opcode) = (work.id, opcode);
        // To some adapters an empty segment is one of 2 GiB.
        (request.sg_list, request.num_sge) = (&mut local, c_int::from(work.local.size > 0));
        request.imm_data_invalidated_rkey_union.imm_data = note.to_be();
        request.wr.rdma = rdma_t { remote_addr: remote.address, rkey: remote.key };
        if work.signals {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        if let Action::Send { inline: true, .. } = work.action {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        // SAFETY: the queue pair is live, and the caller vouches for the memory.
        checked(unsafe {
            ibv_post_send(self.pairs[lane].raw(), &mut request, &mut ptr::null_mut())
        })
        .map_err(|error| Error::new(format!("cannot post work: {error}")))
    }

    unsafe fn expect(&mut self, lane: usize, id: u64, room: Span) -> Result<()> {
        let (mut local, num_sge) = (segment(room), c_int::from(room.size > 0));
        let mut request =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut local, num_sge };
        // SAFETY: the queue pair is live, and the caller vouches for the memory.
        checked(unsafe {
            ibv_post_recv(self.pairs[lane].raw(), &mut request, &mut ptr::null_mut())
        })
        .map_err(|error| Error::new(format!("cannot post a receive: {error}")))
    }

    fn poll(&mut self) -> Result<Option<Completion>> {
        // SAFETY: the queue is live, and a completion is all integers.
        unsafe {
            let mut done: ibv_wc = mem::zeroed();
            match ibv_poll_cq(self.completions.raw(), 1, &mut done) {
                0 => Ok(None),
                1 => Ok(Some(Completion {
                    id: done.wr_id,
                    status: done.status,
                    vendor: done.vendor_err,
                    size: done.byte_len,
                    note: u32::from_be(done.imm_data_invalidated_rkey_union.imm_data),
                })),
                _ => Err(Error::new("cannot poll for completions. Check the kernel's log")),
            }
        }
    }
}
