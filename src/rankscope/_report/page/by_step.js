// A metric by the training's own step. Resumes are marked, and each trial has a colour of its own.

// Returns a rank's points. Their steps are exact where the journal has them, and else estimated.
function pointsByStep(line, rank) {
  const exact = line.by_step;
  const { x, y } = exact ?? line;
  const trialAt = (at) => data.timeline.trials.findLast((it) => it.at <= data.start + at);
  const [since, until] = timeRange();
  const points = [];
  x.forEach((at, i) => {
    const isShown = at !== null && at >= since && at <= until;
    const step = isShown ? (exact ? exact.steps[i] : stepDuring(rank, at)) : null;
    const trial = step === null ? null : ((exact ? exact.trials[i] : trialAt(at)?.trial) ?? 0);
    const last = points.at(-1);
    // A line breaks at a gap, and wherever the job goes back to an earlier step.
    if (last?.step != null && (step === null || step < last.step || trial !== last.trial))
      points.push({ step: null, value: null, trial: last.trial });
    if (step !== null) points.push({ at, step, trial, rank, value: y[i], isExact: Boolean(exact) });
  });
  return [...points, { step: null, value: null, trial: points.at(-1)?.trial }];
}

// Returns a line at each resume, and a band over the steps that were then done again.
function resumeShapes() {
  const resumes = data.timeline.resumes.slice(-MAX_MARKS);
  const upright = { yref: "paper", y0: 0, y1: 1, layer: "below" };
  return resumes.flatMap(({ step, reached, attempt }) => [
    {
      ...upright,
      type: "rect",
      x0: step,
      x1: Math.max(reached, step),
      fillcolor: colour("muted"),
      opacity: 0.12,
      line: { width: 0 },
    },
    {
      ...upright,
      type: "line",
      layer: "above",
      name: `attempt ${attempt}`,
      x0: step,
      x1: step,
      line: { color: colour("muted"), width: 1, dash: "dash" },
      label: resumes.length <= 8 ? lineLabel(`attempt ${attempt}`, "left") : undefined,
    },
  ]);
}

function groupsByStep(points, blamed, ranks) {
  const trials = [...new Set(points.map((point) => point.trial))].filter(Number.isInteger);
  const picked = view.number("rank");
  if (trials.length > 1) {
    const shown = points.filter((it) => it.step === null || !ranks.includes(picked) || it.rank === picked);
    return trials.slice(-PALETTE.length).map((trial, i) => ({
      name: `trial ${trial}`,
      paint: PALETTE[i],
      points: shown.filter((point) => point.trial === trial),
    }));
  }
  return groupsByRank(ranks, blamed, false).groups.map((group) => ({
    ...group,
    points: points.filter((point) => point.step === null || group.members.includes(point.rank)),
  }));
}

function drawCurveByStep(figure, curve, blamed) {
  const ranks = Object.keys(curve.lines).map((key) => JSON.parse(key));
  const byRank = ranks.map((rank) => pointsByStep(curve.lines[rank], rank));
  const groups = groupsByStep(byRank.flat(), blamed, ranks);
  const values = byRank.map((points) => points.map((it) => it.value).filter((it) => it !== null));
  const [unit, size] = scaleFor(curve.unit, largestOf(values.flat()));
  const scale = fitScale(values, curve.unit);
  const runs = nonfiniteRuns(curve, ranks);
  const isOff = (it) => it.value !== null && (it.value < scale.low || it.value > scale.high);
  const spikes = byRank.flat().filter(isOff);
  const trials = new Set(byRank.flat().map((point) => point.trial ?? 0)).size;
  const notes = [
    runs.length ? `${remarkOn(runs)}.` : "",
    spikes.length ? `Off the scale: ${remarkOn(spikes, curve.unit)}.` : "",
    trials > groups.length && trials > 1 ? `The last ${groups.length} of ${trials} trials.` : "",
    data.timeline.counts_from_attempt ? "Some attempts count their steps from 0." : "",
    values.flat().length ? "" : "It has no value that belongs to a step.",
  ];
  plot(figure, {
    title: captionOf(curve.title, unit) + (scale.type === "log" ? ", log scale" : ""),
    legend: groups.map(({ name, paint }) => [name, paint]),
    note: notes.filter(Boolean).join(" "),
    traces: groups.map(({ name, paint, points }) => ({
      name,
      customdata: points,
      mode: points.length < 50 ? "lines+markers" : "lines",
      marker: { size: 4 },
      line: { color: paint, width: 1.2 },
      x: points.map((point) => point.step),
      y: points.map((point) => (point.value === null ? null : point.value / size)),
    })),
    layout: {
      ...curveLayout(figure, curve, scale),
      shapes: resumeShapes(),
      xaxis: { type: "linear", title: { text: "step", font: { size: 11 }, standoff: 4 } },
    },
    describe: ({ customdata: it }) =>
      [
        `${nameOf(it.rank)}: ${quantity(it.value, curve.unit)}`,
        curve.title,
        `${it.isExact ? "" : "about "}step ${counted(it.step)}${trials > 1 ? ` of trial ${it.trial}` : ""}`,
        clock.full(data.start + it.at),
      ].join("\n"),
    choose: ({ customdata: it }) => view.change({ rank: it.rank ?? "" }),
  });
}
