// Fills the page from the two JSON elements before this script. Names are only ever set as text.
"use strict";

const byId = (id) => document.getElementById(id);
const { ranks, kinds, pairs, rounds, verdict, ending } = JSON.parse(byId("report").textContent);
const summary = JSON.parse(byId("summary").textContent);

// Okabe and Ito's colours, which colour-blind eyes tell apart.
const COLORS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7"];

const share = (i, j) => (100 * pairs.bandwidth[i][j]) / kinds[pairs.kind[i][j]].bandwidth;
const stored = (name) => (i, j) => pairs[name][i][j];
const METRICS = [
  { name: "bandwidth", unit: "MiB/s", of: stored("bandwidth") },
  { name: "bandwidth, against the median of its kind", unit: "%", of: share },
  { name: "bandwidth in the worst 1% of rounds", unit: "MiB/s", of: stored("bandwidth_tail") },
  { name: "median latency", unit: "µs", of: stored("latency"), lessIsBetter: true },
  { name: "latency of the worst 1%", unit: "µs", of: stored("latency_tail"), lessIsBetter: true },
  { name: "rounds measured", unit: "rounds", of: stored("rounds") },
];

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

// Plotly reads its labels as markup.
function literal(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function eachPair(visit) {
  pairs.kind.forEach((row, i) => row.forEach((kind, j) => kind !== null && visit(i, j, kind)));
}

function writeSummary() {
  for (const id of ["plan", "progress", "headline"]) byId(id).textContent = summary[id];
  summary.findings.forEach((text) => add(byId("findings"), "li", text));
  summary.caveats.forEach((text) => add(byId("caveats"), "p", text));
  if (ending.state === "failed") add(byId("findings"), "li", `The run failed: ${ending.cause}.`);
  const isBad = verdict.outlier_count + verdict.wrong_messages > 0 || ending.state === "failed";
  byId("verdict").classList.toggle("bad", isBad);
  for (const { rows, figures } of summary.tables) {
    const table = add(byId("tables"), "table");
    rows.forEach((cells, row) => {
      const line = add(table, "tr");
      cells.forEach((text, column) => {
        const cell = add(line, row === 0 ? "th" : "td", text);
        cell.classList.toggle("figure", column >= 1 && column <= figures);
      });
    });
  }
}

function plot(id, traces, layout) {
  const common = {
    colorway: COLORS,
    font: { family: "system-ui, sans-serif", size: 13 },
    // Margins that adapt have a chart drawn several times over, which takes seconds if it is large.
    margin: { t: 28, r: 34, b: 50, l: 70, autoexpand: false },
    modebar: { orientation: "v", remove: ["select", "lasso"] },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  return Plotly.react(id, traces, { ...common, ...layout }, { responsive: true, displaylogo: false });
}

function axis(text) {
  return { title: { text }, rangemode: "tozero", exponentformat: "SI", minexponent: 5 };
}

function drawMatrix() {
  const metric = METRICS[byId("metric").selectedIndex];
  const chosen = byId("kind").selectedIndex - 1;
  const z = ranks.map(() => new Array(ranks.length).fill(null));
  const values = [];
  eachPair((i, j, kind) => {
    if (chosen < 0 || kind === chosen) values.push((z[i][j] = z[j][i] = metric.of(i, j)));
  });
  // A few pairs of another kind would otherwise leave all the rest one colour.
  const sorted = Float32Array.from(values).sort();
  const median = sorted[sorted.length >> 1];
  const zmax = metric.lessIsBetter ? 3 * median : Math.min(sorted.at(-1), 2 * median);
  const labels = ranks.map((rank) => literal(rank.label));
  const trace = {
    type: "heatmap", x: labels, y: labels, z, zmin: 0, zmax,
    colorscale: "Viridis", reversescale: Boolean(metric.lessIsBetter),
    xgap: Number(ranks.length <= 64), ygap: Number(ranks.length <= 64),
    colorbar: { title: { text: metric.unit }, exponentformat: "none", outlinewidth: 0 },
    hoverongaps: false,
    hovertemplate: `%{y} and %{x}<br>%{z:.4~r} ${metric.unit}<extra></extra>`,
  };
  const names = { type: "category", showgrid: false, constrain: "domain", nticks: 32 };
  const yaxis = { ...names, autorange: "reversed", scaleanchor: "x" };
  const xaxis = { ...names, constraintoward: "right", tickangle: -90 };
  const capacity = Math.min(20 + 8.5 * Math.max(...ranks.map(({ label }) => label.length)), 260);
  const margin = { t: 10, r: 150, b: capacity, l: capacity, autoexpand: false };
  const layout = { xaxis, yaxis, margin, shapes: rings(), plot_bgcolor: "#dde1e6", uirevision: "zoom" };
  return plot("matrix", [trace], layout);
}

// In a large matrix, rings point out the outliers: links at their cells, and the rest on the diagonal.
function rings() {
  const place = (name) => ranks.findIndex(({ label, host }) => label === name || host === name);
  return verdict.outliers.slice(0, ranks.length > 64 ? 20 : 0).map(({ names }) => ({
    type: "circle", xanchor: place(names[0]), yanchor: place(names.at(-1)),
    xsizemode: "pixel", ysizemode: "pixel", x0: -9, x1: 9, y0: -9, y1: 9,
    line: { color: "black", scope: 2 },
  }));
}

// Where cells are smaller than pixels they must be blended, or a slow host's row could be skipped.
function blendIfSmall() {
  const [from, to] = byId("matrix").layout.xaxis.range;
  byId("matrix").classList.toggle("blended", to - from > 400);
}

// Counts in 50 bins from 0, so that an even network shows as one narrow peak.
function histogram(id, series, unit, counted) {
  const most = series.reduce((most, { values }) => values.reduce((a, b) => Math.max(a, b), most), 0);
  const scope = most / 49.5;
  const traces = series.map(({ name, values }) => {
    const y = new Array(50).fill(0);
    values.forEach((value) => y[Math.floor(value / scope)]++);
    const hovertemplate = `%{y} near %{x:.3~r} ${unit}<extra></extra>`;
    return { type: "bar", name: literal(name), x0: scope / 2, dx: scope, y, hovertemplate };
  });
  return plot(id, traces, { barmode: "stack", bargap: 0.1, xaxis: axis(unit), yaxis: axis(counted) });
}

function byKind(figures) {
  const series = kinds.map(({ name }) => ({ name, values: [] }));
  eachPair((i, j, kind) => series[kind].values.push(figures[i][j]));
  return series;
}

function meansOfRanks() {
  const totals = ranks.map(() => ({ sum: 0, count: 0 }));
  eachPair((i, j) => {
    for (const total of [totals[i], totals[j]]) {
      total.sum += pairs.bandwidth[i][j];
      total.count += 1;
    }
  });
  return totals.filter(({ count }) => count > 0).map(({ sum, count }) => sum / count);
}

function drawCharts() {
  METRICS.forEach(({ name }) => add(byId("metric"), "option", name));
  add(byId("kind"), "option", "all pairs");
  kinds.forEach(({ name }) => add(byId("kind"), "option", name));
  byId("metric").onchange = byId("kind").onchange = drawMatrix;
  document.querySelector("main").hidden = false;

  const x = rounds.map((round) => round.number);
  const bisections = rounds.map((round) => round.bisection);
  const mode = rounds.length > 1 ? "lines" : "markers";
  const times = Object.entries({ Communication: 1, Pairing: 0, Snapshot: 2 }).map(([name, part]) => (
    { name, mode, x, y: rounds.map((round) => round.seconds[part]), line: { scope: 1.5 } }
  ));
  const dots = { mode: "markers", x, y: bisections, marker: { size: 5 } };
  const box = { type: "box", name: " ", x: bisections, boxmean: true, hoverinfo: "x" };
  return Promise.all([
    drawMatrix().then((matrix) => (blendIfSmall(), matrix.on("plotly_afterplot", blendIfSmall))),
    histogram("bandwidths", byKind(pairs.bandwidth), "MiB/s", "Pairs"),
    histogram("means", [{ name: "", values: meansOfRanks() }], "MiB/s", "Ranks"),
    histogram("latencies", byKind(pairs.latency), "µs", "Pairs"),
    plot("times", times, { xaxis: axis("Round"), yaxis: axis("Seconds") }),
    plot("bisections", [dots], { xaxis: axis("Round"), yaxis: axis("MiB/s") }),
    plot("box", [box], { xaxis: axis("MiB/s") }),
  ]);
}

writeSummary();
if (kinds.length > 0) {
  drawCharts().then(() => (document.body.dataset.drawnAfterMs = Math.round(performance.now())));
}
