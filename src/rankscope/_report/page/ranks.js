// One rank against the others: where its steps go, and its place in every measure.

const PHASES = ["data", "forward", "backward", "optimizer", "other"];
const MAX_PHASE_ROWS = 8;
const MAX_COMPARED = 10;
const measureOf = (key) => data.measures.find((measure) => measure.key === key);

function valuesOf(measure) {
  measure.byRank ??= new Map(measure.values.map((value, i) => [measure.ranks?.[i] ?? i, value]));
  return measure.byRank;
}

// Chooses all ranks if they are few. Otherwise it chooses the blamed ranks, the picked one, and the
// busiest, median and idlest of the rest.
function phaseRows(work) {
  if (work.size <= MAX_PHASE_ROWS) return [...work.keys()].map((rank) => [rank, ""]);
  const named = new Set([...data.blamed, view.number("rank")].filter((rank) => work.has(rank)));
  const rest = [...work.keys()]
    .filter((rank) => !named.has(rank))
    .sort((a, b) => work.get(b) - work.get(a));
  const spread = new Map([
    [rest[0], "busiest"],
    [rest[rest.length >> 1], "median"],
    [rest.at(-1), "idlest"],
  ]);
  return [...[...named].map((rank) => [rank, ""]), ...(rest.length ? spread : [])];
}

function drawPhases(figure) {
  figure.replaceChildren();
  figure.hidden = !measureOf("step:work");
  if (figure.hidden) return;
  const work = valuesOf(measureOf("step:work"));
  const spent = (phase, rank) => valuesOf(measureOf(`phase:${phase}`)).get(rank) ?? 0;
  const step = (rank) => PHASES.reduce((sum, phase) => sum + spent(phase, rank), 0);
  const caption = add(figure, "figcaption", "A mean step, by phase");
  addLegend(caption, [
    ...PHASES.map((phase) => [phase, colour(phase)]),
    ["of it waiting for peers", colour("text")],
  ]);
  const rows = phaseRows(work);
  const longest = largestOf(rows.map(([rank]) => step(rank)));
  for (const [rank, place] of rows) {
    const role = data.blamed.includes(rank)
      ? "blamed"
      : rank === view.number("rank")
        ? "picked"
        : "";
    const row = add(figure, "div", "", `phase ${role}`);
    add(row, "span", place ? `${rank}, the ${place}` : `rank ${rank}`);
    const bars = add(row, "div");
    const split = add(bars, "div", "", "split");
    for (const phase of PHASES) {
      Object.assign(add(split, "span").style, {
        width: `${(100 * spent(phase, rank)) / longest}%`,
        background: colour(phase),
      });
    }
    add(bars, "div", "", "waited").style.width = `${(100 * spent("waiting", rank)) / longest}%`;
    add(row, "span", quantity(step(rank), "s"));
    const lines = [...PHASES, "waiting"].map(
      (phase) => `${phase} ${quantity(spent(phase, rank), "s")}`,
    );
    row.onmousemove = (event) => showTooltip([`rank ${rank}`, ...lines].join("\n"), event);
    row.onmouseleave = hideTooltip;
  }
  if (rows.length < work.size)
    add(
      figure,
      "p",
      `${rows.length} of ${plural(work.size, "rank")}. Pick any other above.`,
      "muted",
    );
}

function describeRank(rank) {
  const { hosts, endings } = data.ranks;
  if (rank === null) return "here or in a chart, to see it against the others";
  if (!(rank in hosts)) return `Nothing is recorded of a rank ${rank}.`;
  const ends = Object.entries(endings).filter(([, ranks]) => rank in ranks);
  return [
    `On host ${hosts[rank]}.`,
    ...ends.map(([attempt, ranks]) => `Attempt ${attempt}: ${ranks[rank]}.`),
  ].join(" ");
}

// Lists the picked rank's measures, those farthest from the other ranks' median first.
function drawComparison(parent, rank) {
  parent.replaceChildren();
  const rows = data.measures
    .filter((measure) => valuesOf(measure).has(rank) && measure.values.length > 1)
    .map((measure) => {
      const others = [...valuesOf(measure)]
        .filter(([other]) => other !== rank)
        .map(([, value]) => value)
        .sort((a, b) => a - b);
      const [own, usual] = [valuesOf(measure).get(rank), median(others)];
      const distance =
        Math.abs(own - usual) / (others.at(-1) - others[0] + Math.abs(usual) / 10 || 1e-9);
      return { measure, distance, numbers: [own, usual, others[0], others.at(-1)] };
    })
    .sort((a, b) => b.distance - a.distance);
  if (!rows.length) return;
  add(parent, "h3", `Where rank ${rank} differs most`);
  const columns = ["measure", `rank ${rank}`, "others' median", "lowest", "highest"];
  const table = add(parent, "table");
  const head = add(add(table, "thead"), "tr");
  columns.forEach((column, i) => add(head, "th", column, i ? "n" : ""));
  const body = add(table, "tbody");
  for (const { measure, numbers } of rows.slice(0, MAX_COMPARED)) {
    const row = add(body, "tr", "", "first");
    add(add(row, "td"), "a", measure.title).href =
      `#${new URLSearchParams({ show: "ranks", rank, measure: measure.key })}`;
    numbers.forEach((value, i) => {
      add(row, "td", quantity(value, measure.unit), "n").dataset.label = columns[i + 1];
    });
  }
}

function drawRanks() {
  const rank = view.number("rank");
  byId("about").textContent = describeRank(rank);
  drawPhases(byId("phases"));
  drawComparison(byId("picked"), rank);
  const measure = measureOf(view.text("measure")) ?? data.measures[0];
  byId("by-rank").hidden = !measure || rankCount() < 2;
  if (byId("by-rank").hidden) return;
  byId("by-rank").firstChild.value = measure.key;
  drawMeasure(byId("by-rank").lastChild, measure, data.blamed);
}
