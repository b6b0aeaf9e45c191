// Starting the page: unpacking its data, and connecting the controls and links to the view.

const CURVES_AT_FIRST = 7;
// Following a link to a section resets these choices. The reader's other choices stay.
const SET_BY_LINK = { logs: ["rank", "attempt", "level", "search", "at"] };
const drawnFor = new WeakMap();

async function unpack(id) {
  const text = atob(byId(`packed-${id}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).text();
}

// Redraws an element if it is visible, and its size, the theme or a choice in `names` has changed.
function refresh(element, names, drawIt) {
  const state = JSON.stringify([
    element.clientWidth,
    darkMode.matches,
    byTouch.matches,
    ...names.map(view.text),
  ]);
  if (
    !element.clientWidth ||
    element.closest("details:not([open])") ||
    drawnFor.get(element) === state
  )
    return;
  drawnFor.set(element, state);
  drawIt(element);
}

const curveOf = (key) => data.curves.find((curve) => curve.key === key);

function drawCurves(grid) {
  const chosen = curveOf(view.text("metric"));
  const curves = [...new Set([chosen, ...data.curves].filter(Boolean))].slice(0, CURVES_AT_FIRST);
  // All figures are added first, since their number sets the width of each chart.
  while (grid.children.length < curves.length) add(grid, "figure");
  curves.forEach((curve, i) => drawCurve(grid.children[i], curve, data.blamed));
}

function draw() {
  const target = view.text("show") ? byId(view.text("show")) : null;
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details"))
    fold.open = true;
  for (const control of all("[data-view]")) {
    const value = view.text(control.dataset.view);
    if (control.value !== value && (value || control.dataset.view !== "measure"))
      control.value = value;
  }
  for (const time of all("time")) time.textContent = clock.full(Number(time.dataset.at));
  byId("reset").hidden = !view.zoom;
  Object.assign(byId("unpick"), {
    hidden: view.number("rank") === null,
    textContent: `rank ${view.number("rank")} ✕`,
  });
  const overTime = ["rank", "zoom", "zone", "scale", "axis"];
  for (const figure of all(".finding figure")) {
    const { measure, curve, blamed } = figure.dataset;
    const ranks = JSON.parse(`[${blamed}]`);
    if (measure) refresh(figure, ["rank"], () => drawMeasure(figure, measureOf(measure), ranks));
    else refresh(figure, overTime, () => drawCurve(figure, curveOf(curve), ranks, true));
  }
  if (byId("bars")) refresh(byId("bars"), overTime, drawTimeline);
  refresh(byId("ranks"), ["rank", "measure"], drawRanks);
  if (byId("flame")) refresh(byId("flame"), ["rank", "frame"], drawFlame);
  refresh(byId("curves"), [...overTime, "metric"], drawCurves);
  refresh(byId("logs"), [...SET_BY_LINK.logs, "zone"], drawLogs);
  return target;
}

function fillControls() {
  const control = (name) => document.querySelector(`[data-view=${name}]`);
  addOptions(control("zone"), [
    ["", "your zone"],
    ["utc", "UTC"],
  ]);
  control("zone").hidden = !clock.local;
  addOptions(
    control("measure"),
    data.measures.map((measure) => [measure.key, `By rank: ${measure.title}`]),
  );
  const rest = data.curves.length - CURVES_AT_FIRST;
  addOptions(control("metric"), [
    ["", `Show another of the ${data.curves.length} metrics`],
    ...data.curves.map((curve) => [curve.key, curve.title]),
  ]);
  control("metric").hidden = rest <= 0;
  const attempts = [...new Set(logs.rows.map((row) => row.attempt))].filter(
    (attempt) => attempt !== null,
  );
  addOptions(
    control("attempt"),
    attempts.sort((a, b) => a - b).map((attempt) => [attempt, `attempt ${attempt}`]),
  );
}

function follow(event) {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const asked = Object.fromEntries(new URLSearchParams(link.hash.slice(1)));
  const cleared = link.closest("nav") ? [] : (SET_BY_LINK[asked.show] ?? []);
  view.change({ ...Object.fromEntries(cleared.map((name) => [name, ""])), ...asked }, true);
}

async function start() {
  const [facts, lines, plotly] = await Promise.all(["data", "logs", "plotly"].map(unpack));
  [data, logs] = [JSON.parse(facts), JSON.parse(lines)];
  logs.rows = logs.rows.map(namedRow);
  add(document.body, "script", plotly);
  fillControls();
  document.addEventListener("input", ({ target }) =>
    view.change({ [target.dataset.view]: target.value }),
  );
  document.addEventListener("submit", (event) => event.preventDefault());
  document.addEventListener("click", follow);
  document.addEventListener("toggle", ({ target }) => target.open && draw(), true);
  byId("reset").onclick = () => view.change({ zoom: "" });
  byId("unpick").onclick = () => view.change({ rank: "" });
  for (const change of ["popstate", "resize"]) addEventListener(change, draw);
  for (const move of ["scroll", "pointerdown"]) addEventListener(move, hideTooltip);
  for (const move of ["pointermove", "pointerdown"]) {
    addEventListener(move, (event) => (lastPointer = event.pointerType));
  }
  darkMode.addEventListener("change", draw);
  draw()?.scrollIntoView();
  document.body.removeAttribute("aria-busy");
}

start();
