//! Explicit acknowledgements, which travel on a connection of their own.

use std::mem;

use super::{
    ACK_IN_AT, ACK_OUT_AT, ConnSet, Direction, NetLink, NetResult, format::Ack, host_buffer,
};
use crate::LinkResources;

#[derive(Default)]
pub(super) struct Acks {
    pub(super) is_owed: bool,
    is_in_flight: bool,
    /// Whether the connection has failed, and so is not used again.
    pub(super) has_failed: bool,
    /// Why, until the connector asks.
    failure: Option<String>,
}

impl NetLink {
    /// Runs `work` on the connection for acknowledgements, if that is working. An error leaves the
    /// other connections open: if the peer has exited, they hold its last frames.
    #[inline]
    pub(super) fn with_acks(
        &mut self,
        resources: &mut LinkResources,
        work: impl FnOnce(&mut Self, &mut ConnSet, &mut LinkResources) -> NetResult<()>,
    ) {
        if self.acks.has_failed {
            return;
        }
        self.with_conns(resources, |link, conns, resources| {
            if let Err(reason) = work(link, conns, resources) {
                link.acks.has_failed = true;
                link.acks.failure = Some(reason.into());
                resources.needs_service = true;
            }
            Ok(())
        });
    }

    pub(crate) fn take_ack_failure(&mut self) -> Option<String> {
        self.acks.failure.take()
    }

    pub(super) fn send_ack(
        &mut self,
        conns: &mut ConnSet,
        resources: &mut LinkResources,
    ) -> NetResult<()> {
        let memory = self.own_memory(ACK_OUT_AT, size_of::<Ack>());
        let acks = &mut self.acks;
        let conn = conns.acks(Direction::Out);
        while acks.is_in_flight || mem::take(&mut acks.is_owed) {
            if !mem::replace(&mut acks.is_in_flight, true) {
                // SAFETY: no send is using these bytes of the link's own, and they are not
                // written again until this one completes.
                unsafe {
                    memory.write(Ack::new(self.receiver.received));
                    conn.post(host_buffer(memory), Direction::Out)?;
                }
            }
            if conn.poll_send()? == 0 {
                resources.needs_service = true;
                break;
            }
            acks.is_in_flight = false;
        }
        Ok(())
    }

    pub(super) fn expect_ack(&mut self, conns: &mut ConnSet) -> NetResult<()> {
        let buffer = host_buffer(self.own_memory(ACK_IN_AT, size_of::<Ack>()));
        // SAFETY: these bytes of the link's own are read only after the receive completes.
        unsafe { conns.acks(Direction::In).post(buffer, Direction::In) }
    }

    /// A damaged acknowledgement is an error of the connection, because reconnecting repairs it.
    pub(super) fn read_acks(
        &mut self,
        conns: &mut ConnSet,
        resources: &mut LinkResources,
    ) -> NetResult<()> {
        while !self.is_acknowledged()
            && let Some(size) = conns.acks(Direction::In).poll_receive()?
        {
            let size = size.min(size_of::<Ack>());
            // SAFETY: the receive has completed, and the bytes are the link's own.
            let message = unsafe { self.own_memory(ACK_IN_AT, size).as_slice() };
            self.acknowledge(
                resources,
                Ack::parse(message).ok_or("an acknowledgement arrived damaged")?,
            );
            resources.progress_count += 1;
            self.expect_ack(conns)?;
        }
        Ok(())
    }
}
