// A metric over time, with a line for each rank.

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

// Where each finding began, with its number.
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
    label: {
      text: String(number),
      textposition: "end",
      textangle: 0,
      yanchor: "bottom",
      padding: 0,
      font: { size: 10 },
    },
  }));
}

// The part of a line that is in view, with a point more at each end, so that the y axis fits it.
function inView({ x, y }, rank) {
  const [since, until] = timeRange();
  const crosses = (a, b) => a !== null && b !== null && a <= until && b >= since;
  const isKept = (at, i) =>
    at === null || crosses(at, at) || crosses(x[i - 1] ?? null, at) || crosses(at, x[i + 1]);
  return x.flatMap((at, i) => (isKept(at, i) ? [{ at, value: y[i], rank }] : []));
}

// As evidence, only the blamed have a colour. Otherwise, of a few ranks, each has its own.
function drawCurve(figure, curve, blamed, isEvidence = false) {
  const ranks = Object.keys(curve.lines).map((key) => JSON.parse(key));
  const named = singledOut(blamed, (rank) => rank in curve.lines);
  const isSingledOut = new Set(named.keys());
  if (
    !(isEvidence && named.size) &&
    ranks.length <= PALETTE.length &&
    view.number("rank") === null
  ) {
    ranks.forEach((rank, i) => named.has(rank) || named.set(rank, PALETTE[i]));
  }
  const crowd = ranks.filter((rank) => !named.has(rank));
  const groups = [
    [crowd, colour("others")],
    ...[...named].reverse().map(([rank, paint]) => [[rank], paint]),
  ]
    .filter(([members]) => members.length)
    .map(([members, paint]) => ({
      members,
      paint,
      points: members.flatMap((rank) => inView(curve.lines[rank], rank)),
    }));
  const [unit, size] = scaleFor(
    curve.unit,
    largestOf(groups.flatMap(({ points }) => points.map((point) => point.value))),
  );
  const name = (members) =>
    members.length > 1
      ? plural(members.length, named.size ? "other rank" : "rank")
      : members[0] === null
        ? "the process"
        : `rank ${members[0]}`;
  const [total, picked, notes] = [rankCount(), view.number("rank"), []];
  if (ranks.length < total && ranks[0] !== null)
    notes.push(`${ranks.length} of ${plural(total, "rank")} are drawn.`);
  if (picked in data.ranks.hosts && !(picked in curve.lines)) notes.push(`Rank ${picked} is not.`);
  const sampled = ranks.filter((rank) => curve.lines[rank].sampled).length;
  if (sampled)
    notes.push(
      `For ${plural(sampled, "rank")} only some exports were read, so a spike may be missing.`,
    );
  plot(figure, {
    title: captionOf(curve.title, unit),
    legend: groups.map(({ members, paint }) => [name(members), paint]).reverse(),
    note: figure.matches("#curves > :not(:first-child)") ? "" : notes.join(" "),
    traces: groups.map(({ members, paint, points }) => ({
      name: name(members),
      customdata: points,
      marker: { size: 4 },
      mode: points.length < 25 * Math.min(members.length, 8) ? "lines+markers" : "lines",
      line: { color: paint, width: members.length === 1 && isSingledOut.has(members[0]) ? 2 : 1.2 },
      x: points.map((point) => (point.at === null ? null : clock.stamp(data.start + point.at))),
      y: points.map((point) => (point.value === null ? null : point.value / size)),
    })),
    layout: {
      height: figure.clientWidth > 700 ? 240 : 200,
      hoverdistance: 40,
      shapes: findingLines(),
      xaxis: timeAxis(figure),
      yaxis: { rangemode: ["s", "By"].includes(curve.unit) ? "tozero" : "normal" },
    },
    describe: ({ customdata: it }) =>
      `${name([it.rank])}: ${quantity(it.value, curve.unit)}\n${curve.title}\n${clock.full(data.start + it.at)}`,
  });
}
