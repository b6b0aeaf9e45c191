// Plotly draws marks and axes. Captions, legends and tooltips are ours, so they wrap and stay text.

const PALETTE = ["#4f8fe0", "#45b0a0", "#7aa83c", "#c9b037", "#6d6fd8", "#3bb3d9", "#b08968", "#8793a3"];
const STATES = ["starting", "running", "slowed", "warning", "waiting", "hung", "failed", "victim", "suspect", "culprit"];
const MAX_BARS = 8;
const MAX_DOTS = 1500;
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const byTouch = matchMedia("(pointer: coarse), (max-width: 700px)");
const darkMode = matchMedia("(prefers-color-scheme: dark)");
const captionOf = (title, unit) => (unit ? `${title} (${unit})` : title);
const dateOf = (offset) => clock.shifted(data.start + offset);

function showTooltip(text, { clientX, clientY }) {
  const tip = Object.assign(byId("tooltip"), { hidden: false, textContent: text });
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = clientY - tip.offsetHeight - 14;
  tip.style.left = `${Math.max(8, Math.min(clientX - tip.offsetWidth / 2, room))}px`;
  tip.style.top = `${above > 8 ? above : clientY + 20}px`;
}
const hideTooltip = () => { byId("tooltip").hidden = true; };

function addLegend(parent, entries) {
  const legend = add(parent, "p", "", "legend");
  for (const [name, paint] of entries) {
    const entry = add(legend, "span");
    add(entry, "i").style.background = paint;
    entry.append(name);
  }
}

function listen(element) {
  const tell = ({ points: [point], event }) => {
    const box = element.getBoundingClientRect();
    const place = event?.clientX ? event : { clientX: point.bbox.x0, clientY: box.top + box.height / 2 };
    showTooltip(element.describe(point), place);
  };
  element.on("plotly_hover", tell);
  element.on("plotly_click", (click) => { tell(click); element.choose?.(click.points[0]); });
  element.on("plotly_unhover", hideTooltip);
  element.on("plotly_doubleclick", () => element.layout.xaxis.type === "date" && view.change({ zoom: "" }));
  element.on("plotly_relayout", (change) => {
    if (!("xaxis.range[0]" in change)) return;
    const offsets = [0, 1].map((end) => (element._fullLayout.xaxis.r2l(change[`xaxis.range[${end}]`]) - dateOf(0)) / 1000);
    view.change({ zoom: offsets.map((offset) => offset.toFixed(3)).join("~") });
  });
}

function plot(figure, { title, legend, note = "", traces, layout, describe, choose }) {
  if (!figure.firstChild) {
    add(figure, "figcaption");
    add(figure, "div", "", "plot");
    add(figure, "p", "", "muted");
  }
  const [caption, element, remark] = figure.children;
  caption.replaceChildren();
  add(caption, "b", title);
  addLegend(caption, legend);
  Object.assign(remark, { textContent: note, hidden: !note });
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, fixedrange: true, ticklabelstandoff: 3 };
  const isNew = !element.describe;
  Object.assign(element, { describe, choose });
  element.style.height = `${layout.height ?? 190}px`;
  Plotly.react(element, traces.map((trace) => ({ hoverinfo: "none", ...trace })), {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: colour("muted"), family: "system-ui, sans-serif", size: 11 },
    margin: { l: 44, r: 10, t: 14, b: 20 },
    showlegend: false,
    hovermode: "closest",
    // Under a finger, a drag must scroll the page.
    dragmode: byTouch.matches || layout.xaxis.type !== "date" ? false : "zoom",
    ...layout,
    width: element.clientWidth,
    height: layout.height ?? 190,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  }, { displayModeBar: false, showTips: false, doubleClick: false });
  if (isNew) listen(element);
}

function timeRange() {
  if (view.zoom) return view.zoom;
  const [since, until] = data.span;
  return [since - (until - since) / 100, until + (until - since) / 50];
}

function timeAxis(figure) {
  const [since, until] = timeRange();
  const range = [since, until].map((offset) => clock.stamp(data.start + offset));
  const formats = [[86400, "%m-%d %H:%M"], [1200, "%H:%M"], [10, "%H:%M:%S"], [0, "%H:%M:%S.%L"]];
  const days = [...new Set(range.map((stamp) => stamp.slice(0, 10)))].join(" to ");
  return {
    type: "date", fixedrange: false, range, tickangle: 0, nticks: Math.max(figure.clientWidth / 110 | 0, 4),
    tickformat: formats.find(([longest]) => until - since > longest)[1],
    title: { text: `${days} ${clock.zone}`, font: { size: 11 }, standoff: 4 },
  };
}

// The ranks that stand apart from the crowd, each with its colour.
function singledOut(blamed, present) {
  const found = new Map(blamed.slice(0, 4).map((rank, place) => [rank, colour(["culprit", "warning", "hung", "suspect"][place])]));
  const picked = view.number("rank");
  if (picked !== null && !found.has(picked)) found.set(picked, colour("picked"));
  return new Map([...found].filter(([rank]) => present(rank)));
}

function drawTimeline(figure) {
  const rows = [...data.timeline.rows];
  const picked = view.number("rank");
  if (rows.at(-1).row === "other ranks" && picked in data.ranks.hosts && !rows.some(({ row }) => row === picked)) {
    rows.splice(-1, 0, { ...rows.at(-1), row: picked });
  }
  const name = (row) => (typeof row === "number" ? `rank ${row}` : row);
  const [since, until] = timeRange().map((offset) => data.start + offset);
  const fits = (bar) => ((Math.min(bar.until, until) - Math.max(bar.since, since)) / (until - since))
    * (figure.clientWidth - 90) > 7 * bar.label.length + 24;
  const bars = rows.flatMap(({ row, bars }) => bars.map((bar) => ({ ...bar, row })));
  const states = STATES.filter((state) => bars.some((bar) => bar.state === state));
  const traces = states.map((state) => {
    const own = bars.filter((bar) => bar.state === state && bar.until > since && bar.since < until);
    const isStrong = ["hung", "failed", "culprit"].includes(state) || (darkMode.matches && ["warning", "suspect"].includes(state));
    return {
      type: "bar", orientation: "h", name: state, customdata: own, marker: { color: colour(state) },
      y: own.map((bar) => name(bar.row)),
      base: own.map((bar) => clock.stamp(Math.max(bar.since, since))),
      x: own.map((bar) => (Math.min(bar.until, until) - Math.max(bar.since, since)) * 1000),
      text: own.map((bar) => (fits(bar) ? bar.label : "")),
      textposition: "inside", insidetextanchor: "middle", textangle: 0, constraintext: "none",
      textfont: { color: colour(isStrong ? "page" : "text") },
    };
  });
  const marks = data.timeline.marks.filter((mark) => mark.at >= since && mark.at <= until).reverse();
  traces.push({
    name: "findings", mode: "markers+text", customdata: marks, cliponaxis: false,
    x: marks.map((mark) => clock.stamp(mark.at)), y: marks.map((mark) => name(mark.row)),
    text: marks.map((mark) => mark.number), textfont: { color: colour("text") },
    marker: { size: 18, color: colour("page"), line: { color: colour("text"), width: 1.5 } },
  });
  plot(figure, {
    title: "",
    legend: states.map((state) => [state, colour(state)]),
    traces,
    layout: {
      barmode: "overlay", bargap: 0.22, height: 52 + 28 * rows.length, xaxis: timeAxis(figure),
      yaxis: { type: "category", categoryarray: rows.map(({ row }) => name(row)), range: [rows.length - 0.5, -0.5], showgrid: false, ticksuffix: " " },
    },
    describe: ({ customdata: it }) => (it.number ? `${it.title}\n${clock.full(it.at)}`
      : `${name(it.row)}: ${it.state} for ${quantity(it.until - it.since, "s")}\nfrom ${clock.full(it.since)}\n${it.text}`),
    choose: ({ customdata: it }) => it.number && view.change({ show: `finding-${it.number}` }, true),
  });
}

// Where each finding began, with its number.
function findingLines() {
  const [since, until] = timeRange().map((offset) => data.start + offset);
  const marks = data.timeline.marks.filter(({ at }) => at >= since && at <= until);
  const apart = marks.filter(({ at }, i) => marks.slice(0, i).every((graver) => Math.abs(graver.at - at) > (until - since) / 30));
  return apart.map(({ at, number }) => ({
    type: "line", x0: clock.stamp(at), x1: clock.stamp(at), yref: "paper", y0: 0, y1: 1,
    line: { color: colour("muted"), width: 1, dash: "dot" },
    label: { text: String(number), textposition: "end", textangle: 0, yanchor: "bottom", padding: 0, font: { size: 10 } },
  }));
}

// The part of a line that is in view, with a point more at each end, so that the y axis fits it.
function inView({ x, y }, rank) {
  const [since, until] = timeRange();
  const crosses = (a, b) => a !== null && b !== null && a <= until && b >= since;
  const isKept = (at, i) => at === null || crosses(at, at) || crosses(x[i - 1] ?? null, at) || crosses(at, x[i + 1]);
  return x.flatMap((at, i) => (isKept(at, i) ? [{ at, value: y[i], rank }] : []));
}

// As evidence, only the blamed have a colour. Otherwise, of a few ranks, each has its own.
function drawCurve(figure, curve, blamed, isEvidence = false) {
  const ranks = Object.keys(curve.lines).map((key) => JSON.parse(key));
  const named = singledOut(blamed, (rank) => rank in curve.lines);
  const isSingledOut = new Set(named.keys());
  if (!(isEvidence && named.size) && ranks.length <= PALETTE.length && view.number("rank") === null) {
    ranks.forEach((rank, i) => named.has(rank) || named.set(rank, PALETTE[i]));
  }
  const crowd = ranks.filter((rank) => !named.has(rank));
  const groups = [[crowd, colour("others")], ...[...named].reverse().map(([rank, paint]) => [[rank], paint])]
    .filter(([members]) => members.length)
    .map(([members, paint]) => ({ members, paint, points: members.flatMap((rank) => inView(curve.lines[rank], rank)) }));
  const [unit, size] = scaleFor(curve.unit, largestOf(groups.flatMap(({ points }) => points.map((point) => point.value))));
  const name = (members) => (members.length > 1 ? plural(members.length, named.size ? "other rank" : "rank")
    : members[0] === null ? "the process" : `rank ${members[0]}`);
  const [total, picked, notes] = [Object.keys(data.ranks.hosts).length, view.number("rank"), []];
  if (ranks.length < total && ranks[0] !== null) notes.push(`${ranks.length} of ${plural(total, "rank")} are drawn.`);
  if (picked in data.ranks.hosts && !(picked in curve.lines)) notes.push(`Rank ${picked} is not.`);
  const sampled = ranks.filter((rank) => curve.lines[rank].sampled).length;
  if (sampled) notes.push(`For ${plural(sampled, "rank")} only some exports were read, so a spike may be missing.`);
  plot(figure, {
    title: captionOf(curve.title, unit),
    legend: groups.map(({ members, paint }) => [name(members), paint]).reverse(),
    note: notes.join(" "),
    traces: groups.map(({ members, paint, points }) => ({
      name: name(members), customdata: points, marker: { size: 4 },
      mode: points.length < 25 * Math.min(members.length, 8) ? "lines+markers" : "lines",
      line: { color: paint, width: members.length === 1 && isSingledOut.has(members[0]) ? 2 : 1.2 },
      x: points.map((point) => (point.at === null ? null : clock.stamp(data.start + point.at))),
      y: points.map((point) => (point.value === null ? null : point.value / size)),
    })),
    layout: {
      height: figure.clientWidth > 700 ? 240 : 200, hoverdistance: 40, shapes: findingLines(), xaxis: timeAxis(figure),
      yaxis: { rangemode: ["s", "By"].includes(curve.unit) ? "tozero" : "normal" },
    },
    describe: ({ customdata: it }) => `${name([it.rank])}: ${quantity(it.value, curve.unit)}\n${curve.title}\n${clock.full(data.start + it.at)}`,
  });
}

// Of more ranks than there are pixels: the lowest and highest of each stretch.
function extremesOf(dots) {
  const stretch = Math.ceil((2 * dots.length) / MAX_DOTS);
  if (stretch <= 2) return dots;
  return Array.from({ length: Math.ceil(dots.length / stretch) }, (_, i) => {
    const part = dots.slice(i * stretch, (i + 1) * stretch).sort((a, b) => a[1] - b[1]);
    return [part[0], part.at(-1)];
  }).flat();
}

function drawBars(figure, measure, named) {
  const ranks = [...valuesOf(measure).keys()];
  const paints = ranks.map((rank) => named.get(rank) ?? colour("others"));
  const strong = (text, i) => (named.has(ranks[i]) ? `<b>${text}</b>` : text);
  const [low, high] = [Math.min(0, ...measure.values), Math.max(0, ...measure.values)];
  const room = (high - low || 1) * 0.3;
  plot(figure, {
    title: measure.title,
    legend: [],
    traces: [{
      type: "bar", orientation: "h", x: measure.values, y: ranks.map(String), marker: { color: paints },
      text: measure.values.map((value, i) => strong(quantity(value, measure.unit === "s" || measure.unit === "By" ? measure.unit : ""), i)), textposition: "outside", cliponaxis: false,
      textfont: { color: ranks.map((rank) => named.get(rank) ?? colour("muted")), size: 12 },
    }],
    layout: {
      height: 28 + 26 * ranks.length, bargap: 0.3, margin: { l: 44, r: 10, t: 8, b: 8 },
      xaxis: { range: [low && low - room, high + room], visible: false },
      yaxis: {
        type: "category", autorange: "reversed", showgrid: false, showline: true, linecolor: colour("line"), tickvals: ranks.map(String),
        ticktext: ranks.map((rank, i) => `<span style="color:${named.get(rank) ?? colour("muted")}">${strong(`rank ${rank}`, i)}</span> `),
      },
    },
    describe: (point) => `rank ${point.y}: ${quantity(point.x, measure.unit)}\nhost ${data.ranks.hosts[point.y]}`,
    choose: (point) => view.change({ rank: point.y }),
  });
}

function drawMeasure(figure, measure, blamed) {
  const values = valuesOf(measure);
  const named = singledOut(blamed, (rank) => values.has(rank));
  if (Object.keys(data.ranks.hosts).length <= MAX_BARS) return drawBars(figure, measure, named);
  const crowd = [...values].filter(([rank]) => !named.has(rank));
  const largest = largestOf(measure.values);
  const [unit, size] = scaleFor(measure.unit, largest);
  const dots = (name, points, marker) => ({
    name, marker, mode: "markers", cliponaxis: false, x: points.map(([rank]) => rank), y: points.map(([, value]) => value / size),
  });
  const said = (rank) => `rank ${rank}: ${quantity(values.get(rank), measure.unit)}`;
  const others = crowd.length > 1
    ? `${plural(crowd.length, named.size ? "other rank" : "rank")}, median ${quantity(median(crowd.map(([, value]) => value)), measure.unit)}`
    : crowd.length && said(crowd[0][0]);
  const [low, high] = [Math.min, Math.max].map((pick) => measure.values.reduce((a, b) => pick(a, b)) / size);
  const room = largest / size / 10 || 1;
  const [total, last] = [Object.keys(data.ranks.hosts).length, largestOf([...values.keys()])];
  plot(figure, {
    title: captionOf(measure.title, unit),
    legend: [...[...named].map(([rank, paint]) => [said(rank), paint]), ...(others ? [[others, colour("others")]] : [])],
    note: values.size < total ? `The page has this for ${values.size.toLocaleString("en-US")} of ${plural(total, "rank")}.` : "",
    traces: [
      dots("others", extremesOf(crowd), { color: colour("others"), size: crowd.length > 64 ? 4 : 9 }),
      ...[...named].map(([rank, paint]) => dots(`rank ${rank}`, [[rank, values.get(rank)]], { color: paint, size: 13, symbol: "diamond" })),
    ],
    layout: {
      xaxis: { range: [-0.5 - last / 50, last * 1.02 + 0.5], tickformat: "d", dtick: last < 10 ? 1 : null, showgrid: false, title: { text: "rank", font: { size: 11 }, standoff: 4 } },
      yaxis: { range: [Math.min(0, low) - room, Math.max(0, high) + room] },
    },
    describe: (point) => `${said(point.x)}\n${measure.title}\nhost ${data.ranks.hosts[point.x]}`,
    choose: (point) => view.change({ rank: point.x }),
  });
}
