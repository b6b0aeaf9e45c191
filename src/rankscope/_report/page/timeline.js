// The job's and the ranks' states, as bars.

const STATES = [
  "queued",
  "starting",
  "running",
  "slowed",
  "warning",
  "waiting",
  "hung",
  "failed",
  "victim",
  "suspect",
  "culprit",
];

function drawTimeline(figure) {
  const rows = [...data.timeline.rows];
  const picked = view.number("rank");
  if (
    rows.at(-1).row === "other ranks" &&
    picked in data.ranks.hosts &&
    !rows.some(({ row }) => row === picked)
  ) {
    rows.splice(-1, 0, { ...rows.at(-1), row: picked });
  }
  const name = (row) => (typeof row === "number" ? `rank ${row}` : row);
  const [since, until] = timeRange().map((offset) => data.start + offset);
  const fits = (bar) =>
    ((Math.min(bar.until, until) - Math.max(bar.since, since)) / (until - since)) *
      (figure.clientWidth - 90) >
    7 * bar.label.length + 24;
  const bars = rows.flatMap(({ row, bars }) => bars.map((bar) => ({ ...bar, row })));
  const states = STATES.filter((state) => bars.some((bar) => bar.state === state));
  const traces = states.map((state) => {
    const own = bars.filter((bar) => bar.state === state && bar.until > since && bar.since < until);
    const isStrong =
      ["hung", "failed", "culprit"].includes(state) ||
      (darkMode.matches && ["warning", "suspect"].includes(state));
    return {
      type: "bar",
      orientation: "h",
      name: state,
      customdata: own,
      marker: { color: colour(state) },
      y: own.map((bar) => name(bar.row)),
      base: own.map((bar) => clock.stamp(Math.max(bar.since, since))),
      x: own.map((bar) => (Math.min(bar.until, until) - Math.max(bar.since, since)) * 1000),
      text: own.map((bar) => (fits(bar) ? bar.label : "")),
      textposition: "inside",
      insidetextanchor: "middle",
      textangle: 0,
      constraintext: "none",
      textfont: { color: colour(isStrong ? "page" : "text") },
    };
  });
  const marks = data.timeline.marks
    .filter((mark) => mark.at >= since && mark.at <= until)
    .reverse();
  traces.push({
    name: "findings",
    mode: "markers+text",
    customdata: marks,
    cliponaxis: false,
    x: marks.map((mark) => clock.stamp(mark.at)),
    y: marks.map((mark) => name(mark.row)),
    text: marks.map((mark) => mark.number),
    textfont: { color: colour("text") },
    marker: { size: 18, color: colour("page"), line: { color: colour("text"), width: 1.5 } },
  });
  plot(figure, {
    title: "",
    legend: states.map((state) => [state, colour(state)]),
    traces,
    layout: {
      barmode: "overlay",
      bargap: 0.22,
      height: 52 + 28 * rows.length,
      xaxis: timeAxis(figure),
      yaxis: {
        type: "category",
        categoryarray: rows.map(({ row }) => name(row)),
        range: [rows.length - 0.5, -0.5],
        showgrid: false,
        ticksuffix: " ",
      },
    },
    describe: ({ customdata: it }) =>
      it.number
        ? `${it.title}\n${clock.full(it.at)}${it.step === null ? "" : `, step ${it.step}`}`
        : `${name(it.row)}: ${it.state} for ${quantity(it.until - it.since, "s")}\nfrom ${clock.full(it.since)}\n${it.text}`,
    choose: ({ customdata: it }) =>
      it.number && view.change({ show: `finding-${it.number}` }, true),
  });
}
