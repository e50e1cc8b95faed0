//! The Noise handshakes that give each connection of an attempt its own keys.
//!
//! Their messages travel as control messages, because a connection of a one-way network could not
//! carry the answer. The lower rank sends the first messages with its request, and the higher rank
//! answers at once. The answers therefore arrive before the connections are up, and cost no wait.

use oxccl_noise::{HandshakeMessage, Initiator, NoiseError, Session, respond};

use super::{Attempt, PeerCtx};

/// The keys of an attempt's connections. All lists here are in the lower rank's order of
/// connections.
pub(super) enum Keys {
    /// The connections are not encrypted.
    None,
    /// This is the lower rank, and waits for the answers.
    Initiated(Vec<Initiator>),
    /// This is the higher rank, and waits for the request.
    Awaited,
    Agreed(Vec<Session>),
    /// A handshake failed, so the attempt cannot succeed.
    Failed(NoiseError),
}

/// The shared key and the context of one connection's handshake.
fn key_and_context(ctx: &PeerCtx<'_>, attempt: Attempt, position: usize) -> ([u8; 32], Vec<u8>) {
    let [lower, higher] = [ctx.comm.rank.min(ctx.peer), ctx.comm.rank.max(ctx.peer)];
    let words = [lower, higher, ctx.class as usize, position].map(|word| word as u64);
    let context = [&[ctx.comm.id][..], &words, &attempt.to_words()].concat();
    let key = blake3::derive_key("oxccl link encryption", &ctx.comm.key);
    (key, bytemuck::cast_slice(&context).into())
}

/// The messages in `bytes`, if there is one for each of `count` connections.
fn split(bytes: &[u8], count: usize) -> Result<&[HandshakeMessage], NoiseError> {
    match bytes.as_chunks() {
        (messages, []) if messages.len() == count => Ok(messages),
        _ => Err(NoiseError::NotAuthentic),
    }
}

impl Keys {
    /// Starts the handshakes of `count` connections. Returns the messages for the request, which
    /// only the lower rank has.
    pub(super) fn start(ctx: &PeerCtx<'_>, attempt: Attempt, count: usize) -> (Self, Vec<u8>) {
        if ctx.comm.rank > ctx.peer {
            return (Self::Awaited, Vec::new());
        }
        let start = |position| {
            let (key, context) = key_and_context(ctx, attempt, position);
            Initiator::start(&key, &context)
        };
        match (0..count).map(start).collect::<Result<(_, Vec<_>), _>>() {
            Ok((initiators, firsts)) => (Self::Initiated(initiators), firsts.into_flattened()),
            Err(error) => (Self::Failed(error), Vec::new()),
        }
    }

    /// Handles the messages in the peer's request. Returns the answers, if this rank owes any.
    pub(super) fn on_request(
        &mut self,
        ctx: &PeerCtx<'_>,
        (attempt, count): (Attempt, usize),
        firsts: &[u8],
    ) -> Option<Vec<u8>> {
        let Self::Awaited = self else { return None };
        let answer = |(position, first)| {
            let (key, context) = key_and_context(ctx, attempt, position);
            respond(&key, &context, first)
        };
        let answered: Result<(_, Vec<_>), _> =
            split(firsts, count).and_then(|firsts| firsts.iter().enumerate().map(answer).collect());
        let answers;
        (*self, answers) = match answered {
            Ok((sessions, seconds)) => (Self::Agreed(sessions), Some(seconds.into_flattened())),
            Err(error) => (Self::Failed(error), None),
        };
        answers
    }

    /// Handles the higher rank's answers.
    pub(super) fn on_answers(&mut self, seconds: &[u8]) {
        let Self::Initiated(initiators) = self else { return };
        let finished = split(seconds, initiators.len()).and_then(|seconds| {
            initiators.drain(..).zip(seconds).map(|(it, second)| it.finish(second)).collect()
        });
        *self = finished.map_or_else(Self::Failed, Self::Agreed);
    }

    pub(super) fn is_pending(&self) -> bool {
        matches!(self, Self::Initiated(_) | Self::Awaited)
    }
}
