// One number for each rank: bars for a few ranks, and dots for many.

const MAX_BARS = 8;
const MAX_DOTS = 1500;

// With more ranks than pixels, keeps only the lowest and the highest dot of each stretch.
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
    traces: [
      {
        type: "bar",
        orientation: "h",
        x: measure.values,
        y: ranks.map(String),
        marker: { color: paints },
        text: measure.values.map((value, i) =>
          strong(
            quantity(value, measure.unit === "s" || measure.unit === "By" ? measure.unit : ""),
            i,
          ),
        ),
        textposition: "outside",
        cliponaxis: false,
        textfont: { color: ranks.map((rank) => named.get(rank) ?? colour("muted")), size: 12 },
      },
    ],
    layout: {
      height: 28 + 26 * ranks.length,
      bargap: 0.3,
      margin: { l: 44, r: 10, t: 8, b: 8 },
      xaxis: { range: [low && low - room, high + room], visible: false },
      yaxis: {
        type: "category",
        autorange: "reversed",
        showgrid: false,
        showline: true,
        linecolor: colour("line"),
        tickvals: ranks.map(String),
        ticktext: ranks.map(
          (rank, i) =>
            `<span style="color:${named.get(rank) ?? colour("muted")}">${strong(`rank ${rank}`, i)}</span> `,
        ),
      },
    },
    describe: (point) =>
      `rank ${point.y}: ${quantity(point.x, measure.unit)}\nhost ${data.ranks.hosts[point.y]}`,
    choose: (point) => view.change({ rank: point.y }),
  });
}

function drawMeasure(figure, measure, blamed) {
  const values = valuesOf(measure);
  const isEvidence = data.evidence.includes(measure.key);
  const named = highlighted(blamed, (rank) => values.has(rank), isEvidence);
  if (rankCount() <= MAX_BARS) return drawBars(figure, measure, named);
  const crowd = [...values].filter(([rank]) => !named.has(rank));
  const largest = largestOf(measure.values);
  const [unit, size] = scaleFor(measure.unit, largest);
  const dots = (name, points, marker) => ({
    name,
    marker,
    mode: "markers",
    cliponaxis: false,
    x: points.map(([rank]) => rank),
    y: points.map(([, value]) => value / size),
  });
  const labelOf = (rank) => `rank ${rank}: ${quantity(values.get(rank), measure.unit)}`;
  const others =
    crowd.length > 1
      ? `${plural(crowd.length, named.size ? "other rank" : "rank")}, median ${quantity(median(crowd.map(([, value]) => value)), measure.unit)}`
      : crowd.length && labelOf(crowd[0][0]);
  const [low, high] = [Math.min, Math.max].map(
    (pick) => measure.values.reduce((a, b) => pick(a, b)) / size,
  );
  const room = largest / size / 10 || 1;
  const [total, last] = [rankCount(), largestOf([...values.keys()])];
  plot(figure, {
    title: captionOf(measure.title, unit),
    legend: [
      ...[...named].map(([rank, paint]) => [labelOf(rank), paint]),
      ...(others ? [[others, colour("others")]] : []),
    ],
    note:
      values.size < total
        ? `The page has this for ${values.size.toLocaleString("en-US")} of ${plural(total, "rank")}.`
        : "",
    traces: [
      dots("others", extremesOf(crowd), {
        color: colour("others"),
        size: crowd.length > 64 ? 4 : 9,
      }),
      ...[...named].map(([rank, paint]) =>
        dots(`rank ${rank}`, [[rank, values.get(rank)]], {
          color: paint,
          size: 13,
          symbol: "diamond",
        }),
      ),
    ],
    layout: {
      xaxis: {
        range: [-0.5 - last / 50, last * 1.02 + 0.5],
        tickformat: "d",
        dtick: last < 10 ? 1 : null,
        showgrid: false,
        title: { text: "rank", font: { size: 11 }, standoff: 4 },
      },
      yaxis: { range: [Math.min(0, low) - room, Math.max(0, high) + room] },
    },
    describe: (point) => `${labelOf(point.x)}\n${measure.title}\nhost ${data.ranks.hosts[point.x]}`,
    choose: (point) => view.change({ rank: point.x }),
  });
}
