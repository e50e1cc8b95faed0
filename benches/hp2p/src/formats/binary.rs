//! HP2P's binary layout, in this machine's byte order and with no padding: the number of ranks as
//! an `i32`; a name for each; then matrices of bytes a second and of seconds, as `f64`s, and one of
//! rounds, as `i32`s.

use oxccl_log::printable;

use crate::report::{Hp2pReport, MEBIBYTE};

/// The size of a name under Open MPI. Each MPI library has its own size.
const NAME_BYTES: usize = 256;
const NAME_BYTES_READ: std::ops::RangeInclusive<usize> = 32..=1024;
const CELL_BYTES: usize = 8 + 8 + 4;

pub(super) fn encode(Hp2pReport { ranks, pairs, settings, .. }: &Hp2pReport) -> Vec<u8> {
    let count = ranks.len();
    let mut bytes = Vec::from((count as i32).to_ne_bytes());
    for label in ranks.iter().map(|rank| &rank.label) {
        let end = bytes.len() + NAME_BYTES;
        bytes.extend(label[..label.floor_char_boundary(NAME_BYTES - 1)].bytes());
        bytes.resize(end, 0);
    }
    let cell = |(rounds, bandwidth): (u64, f64)| {
        let rate = bandwidth * MEBIBYTE;
        (rate, settings.message_bytes as f64 / rate, i32::try_from(rounds).unwrap_or(i32::MAX))
    };
    let cells = (0..count * count)
        .map(|at| pairs.between(at / count, at % count).map(cell).unwrap_or_default());
    bytes.extend(cells.clone().flat_map(|cell| cell.0.to_ne_bytes()));
    bytes.extend(cells.clone().flat_map(|cell| cell.1.to_ne_bytes()));
    bytes.extend(cells.flat_map(|cell| cell.2.to_ne_bytes()));
    bytes
}

/// A binary report.
pub(super) struct Matrix<'a> {
    pub(super) labels: Vec<String>,
    rates: &'a [[u8; 8]],
    rounds: &'a [[u8; 4]],
}

/// Returns the number of ranks and the size of a name, for a file of `len` bytes that begins with
/// `start`. Returns `None` if the length does not match the number of ranks, which rules out text
/// files.
pub(super) fn layout(start: [u8; 4], len: usize) -> Option<(usize, usize)> {
    let count = usize::try_from(i32::from_ne_bytes(start)).ok()?;
    let names =
        len.checked_sub(start.len())?.checked_sub((count * count).checked_mul(CELL_BYTES)?)?;
    let width = names.checked_div(count)?;
    (width * count == names && NAME_BYTES_READ.contains(&width) && width.is_power_of_two())
        .then_some((count, width))
}

impl<'a> Matrix<'a> {
    /// `None` unless `bytes` have a [`layout`].
    pub(super) fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (start, rest) = bytes.split_first_chunk()?;
        let (count, width) = layout(*start, bytes.len())?;
        let cells = count * count;
        let (names, matrices) = rest.split_at(count * width);
        let label = |name: &[u8]| {
            let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
            printable(&String::from_utf8_lossy(name))
        };
        Some(Self {
            labels: names.chunks(width).map(label).collect(),
            rates: matrices[..8 * cells].as_chunks().0,
            rounds: matrices[16 * cells..].as_chunks().0,
        })
    }

    /// The bandwidth in MiB/s, if the two ranks were ever paired.
    pub(super) fn bandwidth(&self, row: usize, column: usize) -> Option<f64> {
        let at = row * self.labels.len() + column;
        let rate = f64::from_ne_bytes(self.rates[at]);
        (i32::from_ne_bytes(self.rounds[at]) > 0 && rate.is_finite() && rate > 0.0)
            .then_some(rate / MEBIBYTE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accumulator::tests::simulate;
    use crate::pairing::Pairing;

    /// Two ranks that met three times at 2 MiB/s, with names of `width` bytes.
    fn file(width: usize) -> Vec<u8> {
        let names = ["ash", "birch"].map(|name| format!("{name:\0<width$}")).concat();
        let figures =
            [0.0, 2_097_152.0, 2_097_152.0, 0.0, 0.0, 0.5, 0.5, 0.0].map(f64::to_ne_bytes);
        let rounds = [0, 3, 3, 0].map(i32::to_ne_bytes);
        [&2i32.to_ne_bytes(), names.as_bytes(), figures.as_flattened(), rounds.as_flattened()]
            .concat()
    }

    #[test]
    fn the_layout_is_that_of_hp2p() {
        assert_eq!(encode(&simulate(&["ash", "birch"], (Pairing::All, 3), |_| 2.0)), file(256));
    }

    #[test]
    fn names_of_any_mpi_library_are_read_and_a_cut_file_is_not() {
        for bytes in [128, 256].map(file) {
            let matrix = Matrix::decode(&bytes).unwrap();
            assert_eq!(matrix.labels, ["ash", "birch"]);
            assert_eq!([matrix.bandwidth(0, 0), matrix.bandwidth(0, 1)], [None, Some(2.0)]);
            assert!((1..100).all(|cut| Matrix::decode(&bytes[..bytes.len() - cut]).is_none()));
        }
        for count in [0, -1, i32::MAX] {
            assert!(Matrix::decode(&[&count.to_ne_bytes()[..], &[0; 276]].concat()).is_none());
        }
    }
}
