//! Opens reports in headless Chromium, with no network.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::{Cluster, ipv4};
use crate::{OXCCL, hp2p};

const HOSTILE: &str = "</script><b>";

/// The page as the browser holds it once it has loaded, without its scripts, and its console.
fn open(page: &Path) -> (String, Vec<String>) {
    let profile = tempfile::tempdir().unwrap();
    // Chromium's sandbox cannot start as root, which this namespace makes of any user.
    let flags = "--user --map-root-user --net chromium --headless --no-sandbox --disable-gpu \
                 --disable-quic --no-first-run --disable-background-networking --disable-sync \
                 --disable-component-update --enable-logging=stderr --window-size=1280,900 --dump-dom";
    let mut chromium = Command::new("unshare");
    chromium.args(flags.split(' ')).arg(format!("--user-data-dir={}", profile.path().display()));
    let output = chromium.arg(page).output().unwrap();
    let [dom, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{log}");
    // The browser's own pages have consoles too.
    let is_ours = |line: &&str| line.contains(":CONSOLE") && !line.contains("source: chrome://");
    let console = log.lines().filter(is_ours).map(Into::into).collect();
    (dom.split_once("<script").unwrap().0.into(), console)
}

/// Asserts that the page draws all its charts without complaint, and returns it.
fn drawn(page: &Path) -> String {
    let (dom, console) = open(page);
    assert_eq!(console, [""; 0]);
    let time = dom.split_once("data-drawn-after-ms=\"").expect("the charts are drawn").1;
    let time = time.split_once('"').unwrap().0;
    let bytes = fs::metadata(page).unwrap().len();
    println!("A page of {bytes} bytes was drawn after {time} ms.");
    let charts: Vec<_> = dom.split("class=\"js-plotly-plot").skip(1).collect();
    let marks = [
        "href=\"data:image/png",
        "trace bars",
        "trace bars",
        "trace bars",
        "js-line",
        "class=\"point\"",
        "class=\"box\"",
    ];
    assert_eq!(charts.len(), marks.len());
    charts.iter().zip(marks).for_each(|(chart, mark)| assert!(chart.contains(mark), "{mark}"));
    dom
}

#[test]
fn the_report_draws_offline_and_names_stay_text() {
    let cluster = Cluster::new(&["ash", "birch", "cedar"], ipv4);
    let words = cluster.enter(1);
    let rename = format!("echo '{HOSTILE}' > /proc/sys/kernel/hostname");
    assert!(
        Command::new(&words[0])
            .args(&words[1..])
            .args(["sh", "-c", &rename])
            .status()
            .unwrap()
            .success()
    );
    let run = hp2p(&cluster, &[0, 1, 2], "-n 6 -c all -s 4K", 0);
    assert_eq!(run.report["ranks"][1]["label"], HOSTILE);

    let page = run.directory.path().join("report.html");
    let dom = drawn(&page);
    let as_text = "&lt;/script&gt;&lt;b&gt;";
    assert_eq!(dom.matches(&format!(">{as_text}</text>")).count(), 2, "each axis has it");
    assert!(dom.split("<td").any(|cell| cell.split("</td>").next().unwrap().ends_with(as_text)
        || cell.contains(&format!(">{as_text}, "))));
    assert!(!dom.contains("<b>"));

    let broken = fs::read_to_string(&page).unwrap().replace("Plotly.react(id", "Plotly.absent(id");
    fs::write(&page, broken).unwrap();
    assert_eq!(open(&page).1.len(), 1, "an error would have been seen");
}

#[test]
fn the_report_of_1024_ranks_draws() {
    let run = hp2p(&Cluster::new(&["ash"], ipv4), &[0, 0], "-n 5000 -s 8 -m 1", 0);
    let mut report = run.report;
    let rank = |rank| json!({"label": format!("node{rank}"), "host": format!("node{rank}")});
    report["ranks"] = (0..1024).map(rank).collect();
    for (name, triangle) in report["pairs"].as_object_mut().unwrap() {
        let cell = |row: usize, column: usize| match name.as_str() {
            "kind" => json!(0),
            "rounds" => json!(5),
            _ => json!(900.5 + ((row * 31 + column * 17) % 97) as f64),
        };
        let row = |row| (0..row).map(|column| cell(row, column)).collect::<Value>();
        *triangle = (0..1024).map(row).collect();
    }
    let [json, page] = ["large.json", "large.html"].map(|name| run.directory.path().join(name));
    fs::write(&json, report.to_string()).unwrap();
    let mut render = Command::new(OXCCL);
    assert!(
        render.args(["hp2p", "render"]).arg(json).arg("-o").arg(&page).status().unwrap().success()
    );
    assert!(drawn(&page).contains(">node0</text>"));
}
