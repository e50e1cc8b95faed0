//! What the runtime derives from a call, beyond what the ABI gives.

use oxccl_abi::Call;

/// A call's collective, type and operator in the first three bytes of a word, and its root in the
/// last four.
#[inline]
pub fn packed_kind(call: &Call<'_>) -> u64 {
    let codes = [call.collective.code(), call.data_type.code(), call.op.code(), 0];
    u64::from(u32::from_le_bytes(codes)) | (call.root as u64) << 32
}

/// `rank`'s call, out of place, from the `shared` part of a call whose counts all ranks know.
pub(crate) fn call_of_rank<'a>(shared: &Call<'a>, rank: usize) -> Call<'a> {
    let own_count = shared.input_counts().get(rank).or(shared.output_counts().get(rank));
    let mut call = *shared;
    call.count = own_count.map_or(shared.count, |&count| count);
    call
}
