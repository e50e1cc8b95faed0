//! What a run finds, for the table and the JSON report alike.

use crate::Collective;
use crate::options::Series;

/// The process of a rank.
pub(crate) struct RankProcessInfo {
    pub(crate) pid: u32,
    pub(crate) host: String,
    pub(crate) device: DeviceDescription,
}

/// Where a rank's buffers are: the device's number, its PCI address, and its name.
pub(crate) type DeviceDescription = (usize, String, String);

/// One size of one series.
pub(crate) struct SizeResult {
    pub(crate) series: Series,
    /// The size of the larger buffer.
    pub(crate) bytes: usize,
    /// The elements in a block.
    pub(crate) count: usize,
    pub(crate) out_of_place: Measurement,
    pub(crate) in_place: Measurement,
    /// The timed calls for each figure.
    pub(crate) iterations: usize,
    /// None for sends and receives.
    pub(crate) algorithm: Option<String>,
}

impl SizeResult {
    pub(crate) fn operator_name(&self) -> &'static str {
        let Series { collective, operator, .. } = self.series;
        // nccl-tests labels sendrecv with its default operator, and scripts may match on that.
        if collective.reduces() || collective == Collective::SendRecv {
            operator.name()
        } else {
            "none"
        }
    }

    /// The root, or -1 where there is none.
    pub(crate) fn root(&self) -> i64 {
        if self.series.collective.is_rooted() { self.series.root as i64 } else { -1 }
    }
}

pub(crate) struct Measurement {
    /// For one call, averaged over ranks.
    pub(crate) microseconds: f64,
    /// Both in 10⁹ bytes a second.
    pub(crate) algorithm_bandwidth: f64,
    pub(crate) bus_bandwidth: f64,
    /// `None` if nothing was checked.
    pub(crate) wrong: Option<WrongCounts>,
}

/// What the checks found, over all ranks.
#[derive(Clone, Copy, Default)]
pub(crate) struct WrongCounts {
    pub(crate) elements: u64,
    /// The outputs, one for each rank and call, that held those elements.
    pub(crate) outputs: u64,
}

#[derive(Default)]
pub(crate) struct RunSummary {
    pub(crate) wrong: WrongCounts,
    /// The transports between the ranks. Empty if there is only one rank.
    pub(crate) transports: Vec<String>,
    bus_bandwidth_sum: f64,
    figures: usize,
}

impl RunSummary {
    pub(crate) fn add(&mut self, row: &SizeResult) {
        for figures in [&row.out_of_place, &row.in_place] {
            let wrong = figures.wrong.unwrap_or_default();
            self.wrong.elements += wrong.elements;
            self.wrong.outputs += wrong.outputs;
            self.bus_bandwidth_sum += figures.bus_bandwidth;
            self.figures += 1;
        }
    }

    pub(crate) fn average_bus_bandwidth(&self) -> f64 {
        self.bus_bandwidth_sum / self.figures as f64
    }
}

/// The median of `values`, unless there are none.
pub fn median(values: &[f64]) -> Option<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}
