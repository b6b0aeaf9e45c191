// A metric over time, with a line for each rank.

const MAX_MARKS = 200;
const PALETTE = [
  "#4f8fe0",
  "#45b0a0",
  "#7aa83c",
  "#c9b037",
  "#6d6fd8",
  "#3bb3d9",
  "#b08968",
  "#8793a3",
];

const lineLabel = (text, xanchor) => ({
  text,
  textposition: "end",
  textangle: 0,
  xanchor,
  yanchor: "top",
  padding: 4,
  font: { size: 10 },
});

// Returns a numbered line at the start of each finding. Of two that are close, the graver stays.
function findingLines() {
  const [since, until] = timeRange().map((offset) => data.start + offset);
  const marks = data.timeline.marks.filter(({ at }) => at >= since && at <= until);
  const apart = marks.filter(({ at }, i) =>
    marks.slice(0, i).every((graver) => Math.abs(graver.at - at) > (until - since) / 30),
  );
  return apart.map(({ at, number }) => ({
    type: "line",
    x0: clock.stamp(at),
    x1: clock.stamp(at),
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: colour("muted"), width: 1, dash: "dot" },
    label: lineLabel(String(number), "right"),
  }));
}

function trialLines() {
  const later = data.timeline.trials.filter(({ trial }) => trial).slice(-MAX_MARKS);
  return later.map(({ at, trial }) => ({
    type: "line",
    x0: clock.stamp(at),
    x1: clock.stamp(at),
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: colour("muted"), width: 1, dash: "dash" },
    label: later.length <= 8 ? lineLabel(`trial ${trial}`, "left") : undefined,
  }));
}

const nameOf = (rank) => (rank === null ? "the process" : `rank ${rank}`);

// Returns the runs of non-finite values, the earliest first, each marked at the last finite value.
function nonfiniteRuns(curve, ranks) {
  const [since, until] = timeRange();
  const runs = ranks.flatMap((rank) => {
    const { x, y, nonfinite = [] } = curve.lines[rank];
    return nonfinite.map((run) => {
      const before = y.findLast((value, i) => value !== null && x[i] <= (run.at + run.until) / 2);
      return { ...run, rank, value: before ?? y.find((value) => value !== null) };
    });
  });
  return runs.filter((run) => run.until >= since && run.at <= until).sort((a, b) => a.at - b.at);
}

function shaded(runs) {
  const spans = [];
  for (const { at, until } of runs) {
    if (at <= spans.at(-1)?.[1]) spans.at(-1)[1] = Math.max(spans.at(-1)[1], until);
    else spans.push([at, until]);
  }
  return spans.slice(0, MAX_MARKS).map(([since, until]) => ({
    type: "rect",
    x0: clock.stamp(data.start + since),
    x1: clock.stamp(data.start + until),
    yref: "paper",
    y0: 0,
    y1: 1,
    layer: "below",
    fillcolor: colour("warning"),
    opacity: 0.15,
    line: { width: 0 },
  }));
}

// A run of NaNs may know its exact step.
const stepOf = (point) =>
  Number.isInteger(point.step) ? `step ${counted(point.step)}` : aboutStep(point.rank, point.at);

// Describes the first point, as in `nan at step 7 on rank 1, and on 2 other ranks`.
function remarkOn(points, unit) {
  const [first] = points;
  const others = new Set(points.map((point) => point.rank)).size - 1;
  return [
    first.text ?? quantity(first.value, unit),
    stepOf(first) && ` at ${stepOf(first)}`,
    first.rank === null ? "" : ` on ${nameOf(first.rank)}`,
    others ? `, and on ${plural(others, "other rank")}` : "",
  ].join("");
}

// Returns the point under the pointer. Plotly reports a line's point even if a mark covers it.
function pointedAt({ x, y, xaxis, yaxis, customdata }, marked) {
  const covering = marked.flatMap((trace) =>
    trace.customdata.filter(
      (_, i) =>
        Math.hypot(xaxis.d2p(trace.x[i]) - xaxis.d2p(x), yaxis.d2p(trace.y[i]) - yaxis.d2p(y)) < 7,
    ),
  );
  return covering.at(-1) ?? customdata;
}

function leftUndrawn(curve, ranks) {
  const [total, picked, notes] = [rankCount(), view.number("rank"), []];
  if (ranks.length < total && ranks[0] !== null)
    notes.push(`${ranks.length} of ${plural(total, "rank")} are drawn.`);
  if (picked in data.ranks.hosts && !(picked in curve.lines)) notes.push(`Rank ${picked} is not.`);
  const sampled = ranks.filter((rank) => curve.lines[rank].sampled).length;
  if (sampled) notes.push(`For ${plural(sampled, "rank")} only some exports were read.`);
  return notes;
}

// Returns the visible part of a line, plus a point at each end, so that the y axis fits the zoom.
function inView({ x, y }, rank) {
  const [since, until] = timeRange();
  const crosses = (a, b) => a !== null && b !== null && a <= until && b >= since;
  const isKept = (at, i) =>
    at === null || crosses(at, at) || crosses(x[i - 1] ?? null, at) || crosses(at, x[i + 1]);
  return x.flatMap((at, i) => (isKept(at, i) ? [{ at, value: y[i], rank }] : []));
}

// In a finding's chart only the blamed ranks have a colour. Elsewhere all do, if they are few.
function groupsByRank(ranks, blamed, isEvidence) {
  const named = highlighted(blamed, (rank) => ranks.includes(rank));
  const isHighlighted = new Set(named.keys());
  if (
    !(isEvidence && named.size) &&
    ranks.length <= PALETTE.length &&
    view.number("rank") === null
  ) {
    ranks.forEach((rank, i) => named.has(rank) || named.set(rank, PALETTE[i]));
  }
  const name = (members) =>
    members.length > 1
      ? plural(members.length, named.size ? "other rank" : "rank")
      : nameOf(members[0]);
  const others = ranks.filter((rank) => !named.has(rank));
  const groups = [
    [others, colour("others")],
    ...[...named].reverse().map(([rank, paint]) => [[rank], paint]),
  ]
    .filter(([members]) => members.length)
    .map(([members, paint]) => ({ members, paint, name: name(members) }));
  return { groups, named, isHighlighted };
}

const curveLayout = (figure, curve, scale) => ({
  height: figure.clientWidth > 700 ? 240 : 200,
  margin: { l: 44, r: 10, t: 22, b: 20 },
  hoverdistance: 40,
  yaxis: {
    type: scale.type,
    range: scale.range,
    autorange: !scale.range,
    exponentformat: "e",
    minorloglabels: "complete",
    rangemode: ["s", "By"].includes(curve.unit) ? "tozero" : "normal",
  },
});

function drawCurve(figure, curve, blamed, isEvidence = false) {
  if (view.text("axis") === "step" && !isEvidence) return drawCurveByStep(figure, curve, blamed);
  const ranks = Object.keys(curve.lines).map((key) => JSON.parse(key));
  const { groups, named, isHighlighted } = groupsByRank(ranks, blamed, isEvidence);
  for (const group of groups)
    group.points = group.members.flatMap((rank) => inView(curve.lines[rank], rank));
  const [unit, size] = scaleFor(
    curve.unit,
    largestOf(groups.flatMap(({ points }) => points.map((point) => point.value))),
  );
  const byRank = ranks.map((rank) =>
    inView(curve.lines[rank], rank).filter((point) => point.value !== null),
  );
  const scale = fitScale(
    byRank.map((points) => points.map((point) => point.value)),
    curve.unit,
  );
  const onScale = (value) => Math.min(Math.max(value, scale.low), scale.high);
  const spikes = byRank
    .flat()
    .filter((point) => onScale(point.value) !== point.value)
    .sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
  const runs = nonfiniteRuns(curve, ranks);
  // The first of the marks is drawn last, and so lies on top.
  const marks = (kind, points, symbol) => {
    const shown = points.slice(0, MAX_MARKS).reverse();
    return {
      name: kind,
      customdata: shown,
      mode: "markers",
      cliponaxis: false,
      x: shown.map((point) => clock.stamp(data.start + Math.max(point.at, timeRange()[0]))),
      y: shown.map((point) => onScale(point.value) / size),
      marker: {
        size: 11,
        symbol: shown.map(symbol),
        color: shown.map((point) => named.get(point.rank) ?? colour("others")),
        line: { color: colour("page"), width: 1 },
      },
    };
  };
  const lines = groups.map(({ members, paint, points, name }) => ({
    name,
    customdata: points,
    marker: { size: 4 },
    mode: points.length < 25 * Math.min(members.length, 8) ? "lines+markers" : "lines",
    line: { color: paint, width: members.length === 1 && isHighlighted.has(members[0]) ? 2 : 1.2 },
    x: points.map((point) => (point.at === null ? null : clock.stamp(data.start + point.at))),
    y: points.map((point) => (point.value === null ? null : point.value / size)),
  }));
  const marked = [
    marks("off the scale", spikes, (it) => `triangle-${it.value > scale.high ? "up" : "down"}`),
    marks("not finite", runs, () => "x"),
  ].filter((trace) => trace.x.length);
  const notes = [
    ...(runs.length ? [`✕ ${remarkOn(runs)}.`] : []),
    ...(spikes.length ? [`Off the scale: ${remarkOn(spikes, curve.unit)}.`] : []),
    ...(figure.matches("#curves > :not(:first-child)") ? [] : leftUndrawn(curve, ranks)),
  ];
  plot(figure, {
    title: captionOf(curve.title, unit) + (scale.type === "log" ? ", log scale" : ""),
    legend: groups.map(({ name, paint }) => [name, paint]).reverse(),
    note: notes.join(" "),
    traces: [...lines, ...marked],
    layout: {
      ...curveLayout(figure, curve, scale),
      shapes: [...shaded(runs), ...findingLines(), ...trialLines()],
      annotations: stepLabels(groups.at(-1).members[0], figure.clientWidth - 54),
      xaxis: timeAxis(figure),
    },
    describe(point) {
      const it = pointedAt(point, marked);
      return [
        `${nameOf(it.rank)}: ${it.text ?? quantity(it.value, curve.unit)}`,
        curve.title,
        [clock.full(data.start + it.at), stepOf(it)].filter(Boolean).join(", "),
      ].join("\n");
    },
    choose: (point) => view.change({ rank: pointedAt(point, marked).rank ?? "" }),
  });
}
