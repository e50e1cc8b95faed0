//! Acknowledgements that travel alone, on a connection of their own.

use std::mem;

use super::{ACK_IN_AT, ACK_OUT_AT, NetLink, Tried, Way, Wires, format::Ack, host};
use crate::Commons;

#[derive(Default)]
pub(super) struct Acks {
    pub(super) is_owed: bool,
    is_in_flight: bool,
}

impl NetLink {
    pub(super) fn send_ack(&mut self, wires: &mut Wires, commons: &mut Commons) -> Tried<()> {
        let place = self.own(ACK_OUT_AT, size_of::<Ack>());
        let (acks, wire) = (&mut self.acks, wires.acks(Way::Out));
        while acks.is_in_flight || mem::take(&mut acks.is_owed) {
            if !mem::replace(&mut acks.is_in_flight, true) {
                // SAFETY: no send is using these bytes of the link's own, and they are not
                // written again until this one completes.
                unsafe {
                    place.write(Ack::new(self.receiver.whole));
                    wire.post(host(place), Way::Out)?;
                }
            }
            if wire.poll_send()? == 0 {
                commons.unsettled = true;
                break;
            }
            acks.is_in_flight = false;
        }
        Ok(())
    }

    pub(super) fn expect_ack(&mut self, wires: &mut Wires) -> Tried<()> {
        let buffer = host(self.own(ACK_IN_AT, size_of::<Ack>()));
        // SAFETY: these bytes of the link's own are read only after the receive completes.
        unsafe { wires.acks(Way::In).post(buffer, Way::In) }
    }

    /// A damaged acknowledgement is an error of the connection's, since redialling makes it good.
    pub(super) fn read_acks(&mut self, wires: &mut Wires, commons: &mut Commons) -> Tried<()> {
        while !self.is_acknowledged()
            && let Some(size) = wires.acks(Way::In).poll_receive()?
        {
            let size = size.min(size_of::<Ack>());
            // SAFETY: the receive has completed, and the bytes are the link's own.
            let message = unsafe { self.own(ACK_IN_AT, size).as_slice() };
            self.acknowledge(commons, Ack::parse(message).ok_or("an ack came damaged")?);
            commons.moves += 1;
            self.expect_ack(wires)?;
        }
        Ok(())
    }
}
