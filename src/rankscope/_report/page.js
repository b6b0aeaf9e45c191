"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function add(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

// Plotly reads labels as HTML of a sort.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

const lastMoment = Math.max(
  1,
  ...data.timeline.map((bar) => bar.end),
  ...data.curves.flatMap((curve) => Object.values(curve.lines).map((line) => line.x.at(-1))),
);
const [unit, unitSeconds] = lastMoment > 7200 ? ["h", 3600] : lastMoment > 300 ? ["min", 60] : ["s", 1];
const scaled = (moment) => (moment === null ? null : moment / unitSeconds);

function plot(element, traces, layout) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true };
  Plotly.newPlot(element, traces, {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: colour("muted"), family: "system-ui, sans-serif", size: 11 },
    margin: { l: 8, r: 8, t: 26, b: 24 },
    showlegend: true,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal" },
    ...layout,
    xaxis: { ...axis, ticksuffix: ` ${unit}`, range: [0, scaled(lastMoment) * 1.01] },
    yaxis: { ...axis, ...layout.yaxis },
  }, { displayModeBar: false, responsive: true });
}

function drawTimeline() {
  const colours = {
    succeeded: "good", failed: "bad", culprit: "bad", lost: "bad",
    suspect: "warn", cancelled: "warn", running: "busy",
  };
  const rows = [...new Set(data.timeline.map((bar) => bar.row))];
  rows.sort((a, b) => (a === "job" ? -1 : b === "job" ? 1 : b.startsWith("rank") - a.startsWith("rank")
    || a.localeCompare(b, "en", { numeric: true })));
  const traces = [...new Set(data.timeline.map((bar) => bar.kind))].map((kind) => {
    const bars = data.timeline.filter((bar) => bar.kind === kind);
    return {
      type: "bar", orientation: "h", name: kind, hoverinfo: "text",
      marker: { color: colour(colours[kind] ?? "quiet") },
      y: bars.map((bar) => bar.row),
      base: bars.map((bar) => scaled(bar.start)),
      x: bars.map((bar) => scaled(bar.end - bar.start)),
      hovertext: bars.map((bar) => asText(bar.text)),
    };
  });
  plot(byId("timeline"), traces, {
    barmode: "overlay",
    height: 60 + 24 * rows.length,
    yaxis: { categoryorder: "array", categoryarray: rows, autorange: "reversed", showgrid: false },
  });
}

function drawCurve(curve) {
  const card = add(byId("curves"), "div");
  add(card, "h3", curve.title);
  const order = curve.spread ? ["lowest", "highest", "median"] : Object.keys(curve.lines);
  const traces = order.map((name) => {
    const line = curve.lines[name];
    const trace = { name, x: line.x.map(scaled), y: line.y, marker: { size: 4 }, line: { width: 1.5 } };
    trace.mode = line.x.length < 40 ? "lines+markers" : "lines";
    if (curve.spread) trace.line.color = colour(name === "median" ? "busy" : "quiet");
    return trace;
  });
  return () => plot(add(card, "div"), traces, { height: 200, hovermode: "x unified" });
}

function showLogs() {
  const levels = { WARN: 1, ERROR: 2, FATAL: 2 };
  const entries = data.logs.map(([time, attempt, rank, severity, text]) => {
    const row = add(byId("logs").tBodies[0], "tr");
    const level = levels[severity] ?? 0;
    row.className = `level${level}`;
    add(row, "td", new Date(time * 1000).toLocaleTimeString("en-GB"));
    add(row, "td", attempt === null ? "" : `attempt ${attempt}`);
    add(row, "td", rank === null ? "" : `rank ${rank}`);
    add(row, "td", text);
    return { row, attempt, rank, level, text: text.toLowerCase() };
  });
  for (const field of ["attempt", "rank"]) {
    const values = new Set(entries.map((entry) => entry[field]).filter((value) => value !== null));
    for (const value of [...values].sort((a, b) => a - b)) {
      add(byId(field), "option", `${field} ${value}`).value = value;
    }
  }
  const filter = () => {
    const chosen = (field, entry) => ["", String(entry[field])].includes(byId(field).value);
    const words = byId("search").value.toLowerCase();
    for (const entry of entries) {
      entry.row.hidden = !(chosen("attempt", entry) && chosen("rank", entry)
        && entry.level >= Number(byId("severity").value) && entry.text.includes(words));
    }
    byId("count").textContent = `${entries.filter((entry) => !entry.row.hidden).length} of ${entries.length}`;
  };
  byId("filters").addEventListener("input", filter);
  byId("filters").addEventListener("submit", (event) => event.preventDefault());
  filter();
}

showLogs();
if (byId("timeline")) drawTimeline();
// Every card must be in the grid before a chart measures its own.
if (byId("curves")) data.curves.map(drawCurve).forEach((draw) => draw());
