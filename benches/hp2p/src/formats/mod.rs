//! The files that a report is written to, and read back from.

mod binary;
mod html;
mod picture;
mod size_scan;
mod stored;

use std::{
    borrow::Cow,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use oxccl_chart::file;
use oxccl_os::check_memory;
use oxccl_settings::open_file;

use crate::{
    Error, Hp2pOptions, options::ReportFormat, read, report::Hp2pReport, unreadable, unwritable,
};

/// The largest report that is read.
const MAX_MEBIBYTES: u64 = 4096;

impl ReportFormat {
    fn encode(self, report: &Hp2pReport, plotly: &str) -> Vec<u8> {
        match self {
            Self::Html => html::encode(report, plotly),
            Self::Json => serde_json::to_vec(report).expect("a report's keys are all text"),
            Self::Png => picture::of_report(report),
            Self::Binary => binary::encode(report),
        }
    }
}

/// Writes the files that the options ask for.
pub(crate) struct ReportWriter {
    files: Vec<(ReportFormat, PathBuf)>,
    plotly: Cow<'static, str>,
}

impl ReportWriter {
    pub(crate) fn new(
        Hp2pOptions { output, formats, plotly, .. }: &Hp2pOptions,
    ) -> Result<Self, Error> {
        let own = ReportFormat::of(output);
        let formats =
            if formats.is_empty() { &vec![own.unwrap_or(ReportFormat::Html)] } else { formats };
        let path = |format: ReportFormat| match own {
            Some(own) if own == format => output.clone(),
            Some(_) => output.with_extension(format.extension()),
            None => output.with_added_extension(format.extension()),
        };
        let plotly = match plotly {
            Some(path) => html::inlined(&String::from_utf8_lossy(&read(path, 64)?)).into(),
            None => html::PLOTLY.into(),
        };
        Ok(Self { files: formats.iter().map(|&format| (format, path(format))).collect(), plotly })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.files.iter().try_for_each(|(_, path)| file::check(path).map_err(unwritable(path)))
    }

    /// Returns the files' names.
    pub(crate) fn write(&self, report: &Hp2pReport) -> Result<String, Error> {
        for (format, path) in &self.files {
            file::save(path, &format.encode(report, &self.plotly)).map_err(unwritable(path))?;
        }
        Ok(Vec::from_iter(self.files.iter().map(|(_, path)| format!("{path:?}"))).join(", "))
    }
}

/// Converts a report into the format that `output`'s extension names. The input is HTML or JSON. A
/// binary report, which may come from HP2P, can be converted only to PNG.
pub fn render(input: &Path, output: &Path) -> Result<(), Error> {
    let Some(format) = ReportFormat::of(output) else {
        return Err(Error::Options(format!("{output:?} must end in .png, .html, .json or .bin")));
    };
    let rendered = convert(input, format).map_err(unreadable(input))?;
    file::save(output, &rendered).map_err(unwritable(output))
}

fn convert(input: &Path, format: ReportFormat) -> io::Result<Vec<u8>> {
    let mut file = open_file(input, MAX_MEBIBYTES)?;
    let len = file.metadata()?.len() as usize;
    let mut start = [0; _];
    if file.read_exact(&mut start).is_err() || binary::layout(start, len).is_none() {
        return Ok(format.encode(&stored::decode(file)?, html::PLOTLY));
    } else if format != ReportFormat::Png {
        return Err(io::Error::other("a binary report holds only enough for a PNG"));
    }
    // The picture's figures and pixels take up to twice as much as the file.
    check_memory_for(3 * len)?;
    let bytes = fs::read(input)?;
    let matrix = binary::Matrix::decode(&bytes);
    Ok(picture::of_matrix(&matrix.ok_or_else(|| io::Error::other("it changed as it was read"))?))
}

/// Fails unless there is memory for a report of `bytes` bytes plus a rendered page or picture.
fn check_memory_for(bytes: usize) -> io::Result<()> {
    let bytes = bytes + (16 << 20);
    check_memory(bytes).map_err(|limit| {
        io::Error::other(format!("it needs about {} MiB of memory, and {limit}", bytes >> 20))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accumulator::tests::simulate;
    use crate::pairing::Pairing;

    fn decode(bytes: &[u8]) -> Result<Hp2pReport, String> {
        stored::decode(io::Cursor::new(bytes)).map_err(|error| error.to_string())
    }

    fn names(output: &str, formats: &[ReportFormat]) -> Vec<String> {
        let options = Hp2pOptions {
            output: output.into(),
            formats: formats.into(),
            ..Hp2pOptions::default()
        };
        ReportWriter::new(&options)
            .unwrap()
            .files
            .iter()
            .map(|file| file.1.display().to_string())
            .collect()
    }

    #[test]
    fn a_name_gets_one_extension() {
        assert_eq!(names("resu", &[]), ["resu.html"]);
        assert_eq!(names("out.HTML", &[]), ["out.HTML"]);
        assert_eq!(names("out.json", &[]), ["out.json"]);
        assert_eq!(names("run.2", &[ReportFormat::Binary]), ["run.2.bin"]);
        assert_eq!(
            names("out.html", &[ReportFormat::Html, ReportFormat::Png]),
            ["out.html", "out.png"]
        );
    }

    #[test]
    fn a_report_reads_back_whatever_its_hosts_are_called() {
        let hosts = ["</script><b>", "<!--<script>", "{{report}}\"\\", "é\u{2028}"];
        let mut report = simulate(&hosts, (Pairing::All, 2), |_| 256.0);
        report.pairs.latency = report.pairs.bandwidth.clone();
        report.pairs.latency_tail = report.pairs.bandwidth.clone();
        for format in [ReportFormat::Html, ReportFormat::Json] {
            let read = decode(&format.encode(&report, "")).unwrap();
            assert_eq!((&read.ranks, &read.pairs), (&report.ranks, &report.pairs));
        }
        let page = String::from_utf8(ReportFormat::Html.encode(&report, "")).unwrap();
        assert!(!page.contains("<b>") && !page.contains("<!--"));
    }

    #[test]
    fn a_report_of_version_1_is_read_in_every_later_release() {
        let json = include_str!("version-1.json");
        let page = format!(r#"<p><script type="application/json" id="report">{json}</script>"#);
        for text in [json, &page] {
            let report = decode(text.as_bytes()).unwrap();
            assert_eq!((&*report.ranks[2].label, report.settings.message_bytes), ("rank_2", 1024));
            assert_eq!(report.pairs.between(0, 1), Some((1, 195.5)));
            assert_eq!(report.verdict.outliers[0].names, ["rank_1", "rank_2"]);
            assert!(ReportFormat::Png.encode(&report, "").starts_with(b"\x89PNG"));
        }
    }

    #[test]
    fn a_report_that_cannot_be_used_says_why() {
        let json =
            ReportFormat::Json.encode(&simulate(&["a", "b"], (Pairing::All, 1), |_| 1.0), "");
        let json = String::from_utf8(json).unwrap();
        let why = |text: &str| decode(text.as_bytes()).unwrap_err();
        assert!(why(&json[..json.len() / 2]).starts_with("it is not a whole report"));
        assert!(why("{\"version\": 1,\n}").ends_with("As JSON: trailing comma at line 2 column 1"));
        assert!(
            why(&json.replace("\"version\":1", "\"version\":2")).starts_with("it is of version 2")
        );
        assert!(why(&json.replace("[[],[1]]", "[[]]")).starts_with("its pairs do not match"));
    }

    #[test]
    fn a_report_opens_whole_however_it_was_saved_again() {
        let json = include_str!("version-1.json");
        let report = decode(json.as_bytes()).unwrap();
        // Its keys come out sorted, so that the pairs are before the ranks and the version.
        let sorted = format!("{:#}", serde_json::from_str::<serde_json::Value>(json).unwrap());
        let page = String::from_utf8(ReportFormat::Html.encode(&report, "")).unwrap();
        for text in [sorted.replace('\n', "\r\n"), page] {
            let marked = format!("\u{feff}{text}");
            let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
            for bytes in [text.as_bytes(), marked.as_bytes(), &utf16] {
                assert_eq!(decode(bytes).as_ref(), Ok(&report));
            }
        }
    }

    #[test]
    fn a_bloated_report_is_refused_where_it_outgrows_a_real_one() {
        const PAIRS_MISMATCH: &str = "its pairs do not match its ranks";
        const TOO_LARGE: &str = "it holds far more than a report of its ranks does";
        let json = include_str!("version-1.json");
        for (place, filler, why, most_read) in [
            (r#""kind": [[], "#, "[],", PAIRS_MISMATCH, 1 << 16),
            (r#""kind": [[], ["#, "0,", PAIRS_MISMATCH, 1 << 16),
            (r#""ranks": ["#, r#"["",""],"#, PAIRS_MISMATCH, 1 << 20),
            (r#""label": ""#, "x", TOO_LARGE, 1 << 16),
            (r#""names": ["#, r#""","#, TOO_LARGE, 9 << 20),
        ] {
            let bloat = place.to_owned() + &filler.repeat((16 << 20) / filler.len());
            let mut file = io::Cursor::new(json.replacen(place, &bloat, 1));
            let error = stored::decode(&mut file).unwrap_err().to_string();
            assert!(error.starts_with(why) && file.position() < most_read, "{place}: {error}");
        }
    }

    #[test]
    fn a_page_of_1024_ranks_is_under_25_megabytes() {
        let hosts =
            Vec::from_iter((0..1024).map(|host| format!("node{host:04}.cluster.example.org")));
        let hosts = Vec::from_iter(hosts.iter().map(String::as_str));
        let mut random = fastrand::Rng::with_seed(1);
        let mut report =
            simulate(&hosts, (Pairing::All, 1023), |_| 23_000.0 + 999.0 * random.f32());
        assert_eq!((report.verdict.unmeasured_pairs, report.verdict.outlier_count), (0, 0));
        report.rounds = report.rounds.iter().cycle().take(5000).cloned().collect();
        let bytes = ReportFormat::Html.encode(&report, html::PLOTLY).len();
        assert!(bytes < 25_000_000, "{bytes}");
    }
}
