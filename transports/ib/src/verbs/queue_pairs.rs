//! The reliable queue pairs of one connection.

use std::{
    ffi::c_int,
    io, mem,
    os::fd::{BorrowedFd, RawFd},
    ptr,
    sync::Arc,
    time::Instant,
};

use oxccl_sdk::{Error, MemoryKind, Result};
use rdma_sys::{ibv_qp_attr_mask as Mask, *};

use super::{Domain, Verbs, VerbsObject, async_events::QueueFault, checked};
use crate::{
    advice,
    channel::{MAX_ADVERTISED, SLOTS},
    options::IbOptions,
    port::Port,
    queues::{
        Access, MemoryRange, MemoryRegion, Opcode, QpLimits, Queues, Sge, WorkCompletion,
        WorkRequest,
    },
    retries::Retries,
};

/// The depth of a send queue, if the adapter allows it.
const DEPTH: u32 = 64;

/// The inline sizes to request, best first. An adapter reveals its limit only by refusing.
const INLINE: [u32; 3] = [220, 64, 0];

pub(crate) struct QueuePairs {
    // The fields are in the order in which they must be destroyed.
    pairs: Vec<VerbsObject<ibv_qp>>,
    completions: VerbsObject<ibv_cq>,
    events: VerbsObject<ibv_comp_channel>,
    fault: Arc<QueueFault>,
    domain: Arc<Domain>,
    limits: QpLimits,
    own: Port,
    options: IbOptions,
    /// How many changes of state [`Self::connect`] has made, and the retries of the next.
    transitions: usize,
    retries: Retries,
}

/// A change of a queue pair's state: the new attributes, and which of them are set.
type Transition = (ibv_qp_attr, Mask);

fn creation_error(what: &'static str) -> impl Fn(io::Error) -> Error {
    move |error| advice::pin_error(what, MemoryKind::HOST, &error)
}

fn segment(span: Sge) -> ibv_sge {
    ibv_sge { addr: span.address, length: span.size, lkey: span.key }
}

impl QueuePairs {
    /// Creates `options.qps` queue pairs on the port `own`, for a connection to `peer`. They accept
    /// receives at once.
    pub(crate) fn new(
        domain: Arc<Domain>,
        own: Port,
        peer: &Port,
        options: IbOptions,
    ) -> Result<Self> {
        let adapter = &domain.adapter;
        let verbs = &adapter.verbs;
        let qps = options.qps;
        let depth = DEPTH.min(adapter.attributes.max_qp_wr as u32);
        // When a queue pair fails, all of its work completes at once. Allow for a loopback pair
        // too.
        let capacity = (qps + 1) * (depth as usize + MAX_ADVERTISED) + SLOTS;
        let context = adapter.context.raw();
        let fault = Arc::<QueueFault>::default();
        // SAFETY: each object is created from live objects, which the field order drops later.
        let (events, completions) = unsafe {
            let events = (verbs.ibv_create_comp_channel)(context);
            let events = VerbsObject::new(events, verbs.ibv_destroy_comp_channel)
                .map_err(creation_error("make a completion channel"))?;
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*events.raw()).fd), true)?;
            let queue = (verbs.ibv_create_cq)(
                context,
                capacity as c_int,
                fault.as_context(),
                events.raw(),
                0,
            );
            let queue = VerbsObject::new(queue, verbs.ibv_destroy_cq);
            (events, queue.map_err(creation_error("make a completion queue"))?)
        };
        let largest = own.largest.min(peer.largest).get() as usize;
        let limits = QpLimits { qps, depth: depth.into(), inline: 0, largest };
        let mut made = Self {
            pairs: Vec::new(),
            completions,
            events,
            fault,
            domain,
            limits,
            own,
            options,
            transitions: 0,
            retries: Retries::default(),
        };

        let write = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let first = |inline| made.add(SLOTS, inline, write).map(|()| inline as usize);
        let mut attempts = INLINE.into_iter().map(first);
        let best = attempts.next().expect("there are sizes");
        let inline = if best.is_ok() { best } else { attempts.find(Result::is_ok).unwrap_or(best) };
        made.limits.inline = inline?;
        (1..qps).try_for_each(|_| made.add(MAX_ADVERTISED, 0, write))?;
        Ok(made)
    }

    fn verbs(&self) -> &Verbs {
        &self.domain.adapter.verbs
    }

    /// Adds a queue pair whose peer has the given `access`.
    fn add(&mut self, receives: usize, inline: u32, access: ibv_access_flags) -> Result<()> {
        // SAFETY: zero is valid in each field.
        let (mut shape, mut state): (ibv_qp_init_attr, ibv_qp_attr) = unsafe { mem::zeroed() };
        shape.qp_context = self.fault.as_context();
        shape.send_cq = self.completions.raw();
        shape.recv_cq = self.completions.raw();
        shape.qp_type = ibv_qp_type::IBV_QPT_RC;
        shape.cap = ibv_qp_cap {
            max_send_wr: self.limits.depth as u32,
            max_recv_wr: receives as u32,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: inline,
        };
        let verbs = self.verbs();
        let domain = self.domain.protection.raw();
        // SAFETY: the field order drops the domain and the completion queue after the queue pairs.
        let pair = unsafe {
            VerbsObject::new((verbs.ibv_create_qp)(domain, &mut shape), verbs.ibv_destroy_qp)
        }
        .map_err(creation_error("make a queue pair"))?;
        state.qp_state = ibv_qp_state::IBV_QPS_INIT;
        state.pkey_index = self.options.pkey_index;
        state.port_num = self.own.number;
        state.qp_access_flags = access.0;
        let fields = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        modify(verbs, &pair, (state, fields)).map_err(modify_error)?;
        self.pairs.push(pair);
        Ok(())
    }

    pub(crate) fn numbers(&self) -> Vec<u32> {
        // SAFETY: the queue pairs are live.
        self.pairs.iter().map(|pair| unsafe { (*pair.raw()).qp_num }).collect()
    }

    /// Connects each queue pair to the `peer`'s queue pair with the matching entry of `numbers`.
    /// Both ends start their packet sequence numbers at `sequence`, which separates them from
    /// earlier connections.
    ///
    /// Returns false if a step is to be retried. It must then be called again, with the same
    /// arguments.
    pub(crate) fn connect(&mut self, peer: &Port, numbers: &[u32], sequence: u32) -> Result<bool> {
        if numbers.len() != self.pairs.len() {
            return Err(Error::new("the peer made a different number of queue pairs"));
        }
        while let qp = self.transitions / 2
            && let Some(&number) = numbers.get(qp)
        {
            let both = self.transitions_to(peer, number, sequence & 0xff_ffff)?;
            let next = both.into_iter().nth(self.transitions % 2).expect("there are two");
            let call = || modify(&self.domain.adapter.verbs, &self.pairs[qp], next);
            let is_made = self.retries.attempt(self.options.modify_retries, Instant::now, call);
            let is_made = is_made.map_err(|error| {
                let error = modify_error(error);
                Error::new(format!(
                    "{error}. Check that this port has a route to the peer's address"
                ))
            })?;
            if !is_made {
                return Ok(false);
            }
            self.transitions += 1;
        }
        Ok(true)
    }

    /// The changes that connect a queue pair to the `peer`'s queue pair `number`: to
    /// ready-to-receive, and then to ready-to-send.
    fn transitions_to(&self, peer: &Port, number: u32, sequence: u32) -> Result<[Transition; 2]> {
        let route = self.own.route(peer)?;
        let options = &self.options;
        // SAFETY: zero is valid in each field.
        let (mut receiving, mut sending): (ibv_qp_attr, ibv_qp_attr) = unsafe { mem::zeroed() };

        receiving.qp_state = ibv_qp_state::IBV_QPS_RTR;
        receiving.path_mtu = self.own.mtu.min(peer.mtu);
        receiving.dest_qp_num = number;
        receiving.rq_psn = sequence;
        receiving.max_dest_rd_atomic = 1;
        receiving.min_rnr_timer = 12;
        let path = &mut receiving.ah_attr;
        path.dlid = route.lid;
        path.sl = options.service_level;
        path.port_num = self.own.number;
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
        let receiving_fields = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;

        sending.qp_state = ibv_qp_state::IBV_QPS_RTS;
        sending.sq_psn = sequence;
        sending.timeout = options.timeout;
        sending.retry_cnt = options.retries.min(self.domain.adapter.max_retries());
        sending.rnr_retry = 7;
        sending.max_rd_atomic = 1;
        let sending_fields = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        Ok([(receiving, receiving_fields), (sending, sending_fields)])
    }

    /// Arms the completion queue. Returns a descriptor that becomes readable at the next
    /// completion.
    pub(crate) fn arm(&mut self) -> Result<RawFd> {
        let verbs = self.verbs();
        let mut queue = ptr::null_mut();
        let mut context = ptr::null_mut();
        // SAFETY: both objects are live, and each event is acknowledged, as destroying requires.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.events.raw(), &mut queue, &mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
            checked(ibv_req_notify_cq(self.completions.raw(), 0))?;
            Ok((*self.events.raw()).fd)
        }
    }

    /// Whether the queue pairs belong to the parent of this forked process.
    pub(crate) fn are_inherited(&self) -> bool {
        self.completions.is_inherited()
    }
}

/// Moves a queue pair to its next state.
fn modify(
    verbs: &Verbs,
    pair: &VerbsObject<ibv_qp>,
    (mut state, fields): Transition,
) -> io::Result<()> {
    let fields = (fields | Mask::IBV_QP_STATE).0 as c_int;
    // SAFETY: the queue pair is live, and the call only reads the attributes.
    checked(unsafe { (verbs.ibv_modify_qp)(pair.raw(), &mut state, fields) })
}

fn modify_error(error: io::Error) -> Error {
    Error::new(format!("cannot set up a queue pair: {error}"))
}

impl Queues for QueuePairs {
    fn limits(&self) -> QpLimits {
        self.limits
    }

    fn pin(&self, memory: &MemoryRange, access: Access) -> Result<Arc<MemoryRegion>> {
        self.domain.pin(memory, access, self.options.relaxed_ordering)
    }

    fn add_loopback(&mut self) -> Result<()> {
        use ibv_access_flags as Flags;
        let qp = self.pairs.len();
        self.add(1, 0, Flags::IBV_ACCESS_REMOTE_WRITE | Flags::IBV_ACCESS_REMOTE_READ)?;
        let mut transitions = self.transitions_to(&self.own, self.numbers()[qp], 0)?.into_iter();
        transitions
            .try_for_each(|it| modify(self.verbs(), &self.pairs[qp], it))
            .map_err(modify_error)
    }

    unsafe fn post(&mut self, qp: usize, work: WorkRequest) -> Result<()> {
        use ibv_wr_opcode::*;
        let (opcode, remote, imm) = match work.opcode {
            Opcode::Send { imm, .. } => (IBV_WR_SEND_WITH_IMM, Sge::default(), imm),
            Opcode::Write { to, imm: Some(imm) } => (IBV_WR_RDMA_WRITE_WITH_IMM, to, imm),
            Opcode::Write { to, imm: None } => (IBV_WR_RDMA_WRITE, to, 0),
            Opcode::Read { from } => (IBV_WR_RDMA_READ, from, 0),
        };
        let mut local = segment(work.local);
        // SAFETY: zero is valid in each field.
        let mut request: ibv_send_wr = unsafe { mem::zeroed() };
        request.wr_id = work.id;
        request.opcode = opcode;
        // Some adapters treat a zero-length entry as 2 GiB, so pass no entry instead.
        request.sg_list = &mut local;
        request.num_sge = c_int::from(work.local.size > 0);
        request.imm_data_invalidated_rkey_union.imm_data = imm.to_be();
        request.wr.rdma = rdma_t { remote_addr: remote.address, rkey: remote.key };
        if work.signals {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        if let Opcode::Send { inline: true, .. } = work.opcode {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        // SAFETY: the queue pair is live, and the caller guarantees that the memory is valid.
        checked(unsafe { ibv_post_send(self.pairs[qp].raw(), &mut request, &mut ptr::null_mut()) })
            .map_err(|error| Error::new(format!("cannot post work: {error}")))
    }

    unsafe fn post_recv(&mut self, qp: usize, id: u64, room: Sge) -> Result<()> {
        let mut local = segment(room);
        let num_sge = c_int::from(room.size > 0);
        let mut request =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut local, num_sge };
        // SAFETY: the queue pair is live, and the caller guarantees that the memory is valid.
        checked(unsafe { ibv_post_recv(self.pairs[qp].raw(), &mut request, &mut ptr::null_mut()) })
            .map_err(|error| Error::new(format!("cannot post a receive: {error}")))
    }

    fn poll(&mut self) -> Result<Option<WorkCompletion>> {
        // SAFETY: the queue is live, and a completion is all integers.
        unsafe {
            let mut done: ibv_wc = mem::zeroed();
            match ibv_poll_cq(self.completions.raw(), 1, &mut done) {
                0 => Ok(None),
                1 => Ok(Some(WorkCompletion {
                    id: done.wr_id,
                    status: done.status,
                    vendor: done.vendor_err,
                    size: done.byte_len,
                    imm: u32::from_be(done.imm_data_invalidated_rkey_union.imm_data),
                })),
                _ => Err(Error::new("cannot poll for completions. Check the kernel's log")),
            }
        }
    }

    fn check_events(&mut self) -> Result<()> {
        let checked = self.domain.check_events(self.own.number).and_then(|()| self.fault.check());
        if self.options.fails_on_events { checked } else { Ok(()) }
    }
}
