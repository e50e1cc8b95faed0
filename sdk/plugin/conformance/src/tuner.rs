//! The rules for a `Tuner`.

use std::hash::{DefaultHasher, Hash, Hasher};

use oxccl_abi::{
    Call, Collective, CommTunerBox, Cost, DataType, Facts, PluginBox, Protocol, TunedCall, TunerBox,
};
use oxccl_verify::{SampleCall, check_cost_edits};

use crate::{
    communicator::TestCommunicator,
    leaks,
    rule::Rule,
    worker::{TestContext, Watched, attempt, call, ensure, fail},
};

pub(crate) const RULES: &[Rule] = &[
    Rule::single("tuner.start", start, "it starts, and opens for any communicator").basic(),
    Rule::single("tuner.edits", edits, "it changes only the seconds of any table, to valid costs"),
    Rule::paired("tuner.agree", agree, "every rank makes the same edits, every time"),
    Rule::single("tuner.leaks", leaks, "a dropped communicator leaves nothing behind"),
];

/// The algorithms of the tables that are tried. No algorithm supports every call, and users may
/// load others, so a tuner cannot count on any name.
const TABLES: [&[&str]; 4] = [
    &["oneshot", "twoshot", "ring", "tree", "halving", "circulant", "binomial"],
    &["binomial", "direct"],
    &["ring"],
    &["third-party"],
];

/// A call, and the table that a tuner gets for it.
struct Question<'a> {
    communicator: &'a TestCommunicator,
    sample: SampleCall,
    algorithms: &'static [&'static str],
    on_devices: bool,
}

impl<'a> Question<'a> {
    fn all(communicator: &'a TestCommunicator) -> Vec<Self> {
        let counts = [0, 1, 1000, 1 << 18, 1 << 26];
        let calls = Collective::ALL.iter().flat_map(|&collective| {
            counts.map(|count| Call::new(collective, DataType::F32, count))
        });
        // The counts of an uneven call grow with the square of the ranks.
        let calls = calls.filter(|call| !call.collective.is_uneven() || communicator.size() <= 64);
        let with_tables = |(turn, call)| {
            TABLES.map(|algorithms| Self {
                communicator,
                sample: SampleCall::new(call, communicator.size(), 0),
                algorithms,
                on_devices: turn % 3 == 0,
            })
        };
        calls.enumerate().flat_map(with_tables).collect()
    }

    fn table(&self) -> Vec<Cost<'static>> {
        let ways = Protocol::ALL.iter().flat_map(|&protocol| [(protocol, 16), (protocol, 20)]);
        let rows = self.algorithms.iter().zip(1..).flat_map(|(name, place)| {
            let seconds = 1e-5 * f64::from(place);
            ways.clone()
                .map(move |(protocol, power)| Cost::new(name, protocol, 1 << power, seconds))
        });
        rows.collect()
    }

    fn fail(&self, how: &str) -> ! {
        let Call { collective, count, .. } = self.sample.calls()[0];
        fail(format!(
            "{how}, for {collective} of {count} f32 among {}, with a table of {}",
            self.communicator,
            self.algorithms.join(", ")
        ))
    }

    /// The table as `tuner` leaves it. Fails unless the edits are valid.
    fn ask(&self, tuner: &CommTunerBox) -> Vec<Cost<'static>> {
        let hosts = &self.communicator.hosts;
        let call = self.sample.calls()[0].shared();
        let call = TunedCall { call, facts: Facts::new(hosts, true), on_devices: self.on_devices };
        let mut costs = self.table();
        attempt("tune", || tuner.tune(&call, costs.as_mut_slice().into()))
            .and_then(|()| check_cost_edits(&self.table(), &costs))
            .unwrap_or_else(|why| self.fail(&why));
        costs
    }
}

fn open(tuner: &TunerBox, communicator: &TestCommunicator, rank: usize) -> Watched<CommTunerBox> {
    Watched::new(call("open", || tuner.open(&communicator.info(rank))))
}

fn start(context: &TestContext) {
    let tuner = context.start(PluginBox::tuner);
    let communicators = TestCommunicator::all();
    drop(Vec::from_iter(communicators.map(|communicator| open(&tuner, &communicator, 0))));
}

fn edits(context: &TestContext) {
    let tuner = context.start(PluginBox::tuner);
    let (mut asked, mut edited) = (0, 0);
    for communicator in TestCommunicator::all() {
        let opened = open(&tuner, &communicator, 0);
        for question in Question::all(&communicator) {
            asked += 1;
            edited += usize::from(question.ask(&opened) != question.table());
        }
    }
    context.note(format!("it edited {edited} of {asked} tables"));
}

fn agree(context: &TestContext) {
    let tuner = context.start(PluginBox::tuner);
    let mut digest = DefaultHasher::new();
    for communicator in TestCommunicator::all() {
        let questions = Question::all(&communicator);
        let first = open(&tuner, &communicator, 0);
        let answers = Vec::from_iter(questions.iter().map(|question| question.ask(&first)));
        answers.iter().flatten().for_each(|cost| cost.seconds.to_bits().hash(&mut digest));

        // Ranks cache plans and evict them on their own, so ask again in another order.
        let compare = |opened: &CommTunerBox, how: &str| {
            let mut pairs = questions.iter().zip(&answers).rev();
            let differing = pairs.find(|(question, answer)| question.ask(opened) != **answer);
            differing.inspect(|(question, _)| question.fail(how));
        };
        compare(&first, "it made other edits when it was asked again");
        // The step is odd, so the sampled ranks have every place in a host.
        for rank in (1..communicator.size()).rev().step_by((communicator.size() / 32) | 1) {
            let how = format!("ranks 0 and {rank} made different edits");
            compare(&open(&tuner, &communicator, rank), &how);
        }
    }
    let digest = digest.finish();
    ensure!(context.exchange_with_peer(&digest) == digest, "two processes made different edits");
}

fn leaks(context: &TestContext) {
    let tuner = context.start(PluginBox::tuner);
    let communicator = TestCommunicator::all().next().expect("there are several");
    let questions = Question::all(&communicator);
    leaks::ensure_no_leak(context, || {
        let opened = open(&tuner, &communicator, 0);
        questions.iter().for_each(|question| drop(question.ask(&opened)));
    });
}
