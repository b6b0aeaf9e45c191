// Converting between times and step numbers, by interpolating a rank's count of steps.

// Returns the stretches of time in which a rank's count of steps rose.
function risesOf(rank) {
  const lines = curveOf(data.steps)?.lines ?? {};
  const line = lines[rank] ?? Object.values(lines)[0];
  if (!line) return [];
  const { x, y } = line;
  line.rises ??= x.flatMap((at, i) =>
    at !== null && y[i + 1] > y[i] ? [{ start: at, end: x[i + 1], from: y[i], to: y[i + 1] }] : [],
  );
  return line.rises;
}

// A value belongs to the step that has just been counted, and steps are numbered from 0.
function stepAt(rank, at) {
  const rise = risesOf(rank).findLast(({ start }) => start <= at + 0.01);
  if (!rise) return null;
  const { start, end, from, to } = rise;
  return Math.round(from + (to - from) * Math.min((at - start) / (end - start), 1)) - 1;
}

// Like `stepAt`, but null while the rank takes no steps, as when it starts again.
function stepDuring(rank, at) {
  const isStepping = risesOf(rank).some(({ start, end }) => start <= at + 0.01 && at <= end + 0.01);
  return isStepping ? stepAt(rank, at) : null;
}

function aboutStep(rank, at) {
  const step = stepAt(rank, at);
  return step === null ? "" : `about step ${counted(step)}`;
}

// Returns labels at round step numbers, for the top of a chart that is `width` pixels wide.
function stepLabels(rank, width) {
  const [since, until] = timeRange();
  const rises = risesOf(rank).filter(({ start, end }) => end >= since && start <= until);
  if (!rises.length) return [];
  const gap = ((until - since) * 64) / width;
  const pace = median(rises.map(({ start, end, from, to }) => (to - from) / (end - start)));
  const power = 10 ** Math.floor(Math.log10(Math.max(gap * pace, 1)));
  const every = power * [1, 2, 5, 10].find((factor) => factor * power >= gap * pace);
  const labels = [];
  let reached = -Infinity;
  for (const { start, end, from, to } of rises) {
    for (let step = Math.ceil((from - 1) / every) * every; step < to; step += every) {
      const at = start + ((end - start) * (step + 1 - from)) / (to - from);
      if (at > until - gap / 3) break;
      if (at < since || at - reached < 0.8 * gap) continue;
      reached = at;
      labels.push({
        text: `step ${counted(step)}`,
        x: clock.stamp(data.start + at),
        yref: "paper",
        y: 1,
        ax: 0,
        ay: -11,
        arrowhead: 0,
        arrowwidth: 1,
        arrowcolor: colour("muted"),
        borderpad: 0,
        font: { size: 10 },
      });
    }
  }
  return labels.length > 1 ? labels : [];
}
