//! The calls that ranks make, and what each must give.

use fastrand::Rng;
use oxccl_abi::{Call, Collective, DataType};
use oxccl_engine::{CollArgs, Engine, RequestId, Transfer};
use oxccl_link::RawBuf;

/// What a buffer is filled with once its call is over.
const POISON: u32 = 0xdead_dead;

/// A call that is under way, with its buffers.
pub(crate) struct RunningCall {
    pub(crate) request_id: RequestId,
    input: Vec<u32>,
    output: Vec<u32>,
    /// None for a sum of floats, whose bits depend on the algorithm.
    expected: Option<Vec<u32>>,
}

impl RunningCall {
    /// Checks the result, if there is one, and then reuses the buffers as a caller may. Returns a
    /// result that cannot be checked here.
    pub(crate) fn finish(&mut self, has_result: bool) -> Option<Vec<u32>> {
        if let Some(expected) = self.expected.as_ref().filter(|_| has_result) {
            let wrong = || self.output.iter().zip(expected).position(|(got, right)| got != right);
            assert!(self.output == *expected, "element {:?} is wrong", wrong());
        }
        let unchecked = self.expected.is_none().then(|| self.output.clone());
        self.input.fill(POISON);
        self.output.fill(POISON);
        unchecked
    }

    pub(crate) fn assert_untouched_since(&self) {
        assert!(self.output.iter().all(|&value| value == POISON), "written after its call ended");
    }
}

/// What every rank does next: perhaps a collective, and at the same time some messages.
#[derive(Debug)]
pub(crate) struct ScenarioStep {
    salt: u32,
    collective: Option<Call<'static>>,
    /// For each tag, the number of elements and how many ranks along they go.
    messages: Vec<(usize, usize)>,
}

impl ScenarioStep {
    pub(crate) fn new(rng: &mut Rng, size: usize, largest: usize) -> Self {
        const COLLECTIVES: [Collective; 7] = [
            Collective::ALL_REDUCE,
            Collective::ALL_REDUCE,
            Collective::REDUCE,
            Collective::REDUCE_SCATTER,
            Collective::BROADCAST,
            Collective::ALL_GATHER,
            Collective::ALL_TO_ALL,
        ];
        let count = |rng: &mut Rng| {
            let most = [4, 30, 1030, 1030, largest / 8, largest][rng.usize(..6)];
            rng.usize(most / 4..=most) - usize::from(most == 4)
        };
        let mut call = Call::new(COLLECTIVES[rng.usize(..7)], DataType::U32, count(rng));
        if matches!(call.collective, Collective::REDUCE | Collective::BROADCAST) {
            call.root = rng.usize(..size);
        }
        let messages = if rng.bool() { 0 } else { rng.usize(1..5) };
        let collective = (messages == 0 || rng.bool()).then_some(call);
        let messages = (0..messages).map(|_| (count(rng), rng.usize(1..size))).collect();
        Self { salt: rng.u32(..), collective, messages }
    }

    pub(crate) fn all_reduce(count: usize) -> Self {
        let call = Call::new(Collective::ALL_REDUCE, DataType::U32, count);
        Self { salt: 0x9e37_79b9, collective: Some(call), messages: Vec::new() }
    }

    pub(crate) fn broadcast(count: usize, root: usize) -> Self {
        let mut call = Call::new(Collective::BROADCAST, DataType::U32, count);
        call.root = root;
        Self { collective: Some(call), ..Self::all_reduce(count) }
    }

    pub(crate) fn float_sum(count: usize) -> Self {
        let call = Call::new(Collective::ALL_REDUCE, DataType::F32, count);
        Self { collective: Some(call), ..Self::all_reduce(count) }
    }

    /// Elements of a rank's input.
    fn data(&self, rank: usize, start: usize, len: usize) -> impl Iterator<Item = u32> + use<> {
        let salt = self.salt.wrapping_mul(2 * rank as u32 + 1);
        (start as u32..(start + len) as u32).map(move |i| salt.wrapping_add(i * (rank as u32 + 1)))
    }

    /// The length of a rank's input, and its right output.
    fn model(&self, call: &Call<'_>, rank: usize, size: usize) -> (usize, Vec<u32>) {
        let count = call.count;
        let sum = |start| {
            let add = |sum: Vec<u32>, rank| {
                self.data(rank, start, count).zip(sum).map(|(a, b)| a.wrapping_add(b)).collect()
            };
            (0..size).fold(vec![0; count], add)
        };
        let blocks = |start| (0..size).flat_map(|rank| self.data(rank, start, count)).collect();
        match call.collective {
            Collective::REDUCE if rank != call.root => (count, Vec::new()),
            Collective::REDUCE | Collective::ALL_REDUCE => (count, sum(0)),
            Collective::REDUCE_SCATTER => (size * count, sum(rank * count)),
            Collective::BROADCAST => (count, self.data(call.root, 0, count).collect()),
            Collective::ALL_GATHER => (count, blocks(0)),
            _ => (size * count, blocks(rank * count)),
        }
    }

    /// Submits one rank's part. Receives are posted in the opposite order to sends.
    ///
    /// # Safety
    /// Each result must be kept until its call has ended, or the engine has.
    pub(crate) unsafe fn submit(&self, engine: &mut Engine) -> Vec<RunningCall> {
        let rank = engine.comm_info().rank;
        let size = engine.comm_info().hosts.len();
        let mut running = Vec::new();
        if let Some(call) = self.collective {
            let (len, expected) = self.model(&call, rank, size);
            let is_float = call.data_type == DataType::F32;
            let element = |value| if is_float { (value as f32).to_bits() } else { value };
            let input: Vec<u32> = self.data(rank, 0, len).map(element).collect();
            let mut output = vec![0; expected.len()];
            let expected = (!is_float).then_some(expected);
            let from = input.as_ptr().cast();
            let to = output.as_mut_ptr().cast();
            let args = CollArgs::new(call, from, to);
            // SAFETY: the buffers fit the call, and the caller keeps them.
            let request_id = unsafe { engine.submit_collective(&args) };
            running.push(RunningCall { request_id, input, output, expected });
        }
        let tags = 0..self.messages.len();
        for (sends, tag) in
            tags.clone().map(|tag| (true, tag)).chain(tags.rev().map(|t| (false, t)))
        {
            let (len, along) = self.messages[tag];
            let peer = (if sends { rank + along } else { rank + size - along }) % size;
            let data = self.data(if sends { rank } else { peer }, tag, len).collect();
            let (mut input, mut output, expected): (Vec<u32>, _, _) = match sends {
                true => (data, Vec::new(), Vec::new()),
                false => (Vec::new(), vec![0; len], data),
            };
            let address = if sends { input.as_mut_ptr() } else { output.as_mut_ptr() }.cast::<u8>();
            let tag = tag as u64;
            let data_type = DataType::U32;
            let buffer = RawBuf::new(address, 4 * len);
            let transfer = Transfer { sends, peer, tag, data_type, element_size: 4, buffer };
            // SAFETY: the buffer fits the transfer, and the caller keeps it.
            let request_id = unsafe { engine.submit_transfer(&transfer) };
            running.push(RunningCall { request_id, input, output, expected: Some(expected) });
        }
        running
    }
}
