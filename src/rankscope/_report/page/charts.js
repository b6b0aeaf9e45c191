// What all charts share. Plotly draws the marks and axes. Captions, legends and tooltips are plain
// elements, so that they can wrap, and so that Plotly does not read the job's text as markup.

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const byTouch = matchMedia("(pointer: coarse), (max-width: 700px)");
const darkMode = matchMedia("(prefers-color-scheme: dark)");
const captionOf = (title, unit) => (unit ? `${title} (${unit})` : title);
const dateOf = (offset) => clock.shifted(data.start + offset);

// The kind of pointer that was last used. After a touch, a tooltip stays until the next touch.
let lastPointer;

function showTooltip(text, { clientX, clientY }) {
  const tip = Object.assign(byId("tooltip"), { hidden: false, textContent: text });
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = clientY - tip.offsetHeight - 14;
  tip.style.left = `${Math.max(8, Math.min(clientX - tip.offsetWidth / 2, room))}px`;
  tip.style.top = `${above > 8 ? above : clientY + 20}px`;
}
const hideTooltip = () => {
  byId("tooltip").hidden = true;
};

function addLegend(parent, entries) {
  const legend = add(parent, "p", "", "legend");
  for (const [name, paint] of entries) {
    const entry = add(legend, "span");
    add(entry, "i").style.background = paint;
    entry.append(name);
  }
}

function listen(element) {
  const showPoint = ({ points: [point], event }) => {
    const box = element.getBoundingClientRect();
    const place = event?.clientX
      ? event
      : { clientX: point.bbox.x0, clientY: box.top + box.height / 2 };
    showTooltip(element.describe(point), place);
  };
  element.on("plotly_hover", showPoint);
  element.on("plotly_click", (click) => {
    showPoint(click);
    element.choose?.(click.points[0]);
  });
  element.on("plotly_unhover", () => lastPointer === "touch" || hideTooltip());
  // Plotly takes one tap for a double click, so the zoom is reset only where dragging zooms.
  element.on("plotly_doubleclick", () => element.layout.dragmode && view.change({ zoom: "" }));
  element.on("plotly_relayout", (change) => {
    if (!("xaxis.range[0]" in change)) return;
    const offsets = [0, 1].map(
      (end) => (element._fullLayout.xaxis.r2l(change[`xaxis.range[${end}]`]) - dateOf(0)) / 1000,
    );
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
  const axis = {
    gridcolor: colour("line"),
    zeroline: false,
    automargin: true,
    fixedrange: true,
    ticklabelstandoff: 3,
  };
  const isNew = !element.describe;
  Object.assign(element, { describe, choose });
  element.style.height = `${layout.height ?? 190}px`;
  Plotly.react(
    element,
    traces.map((trace) => ({ hoverinfo: "none", ...trace })),
    {
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: colour("muted"), family: "system-ui, sans-serif", size: 11 },
      margin: { l: 44, r: 10, t: 14, b: 20 },
      showlegend: false,
      hovermode: "closest",
      // On a touch screen, dragging must scroll the page.
      dragmode: byTouch.matches || layout.xaxis.type !== "date" ? false : "zoom",
      ...layout,
      width: element.clientWidth,
      height: layout.height ?? 190,
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    },
    { displayModeBar: false, showTips: false, doubleClick: false },
  );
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
  const formats = [
    [86400, "%m-%d %H:%M"],
    [1200, "%H:%M"],
    [10, "%H:%M:%S"],
    [0, "%H:%M:%S.%L"],
  ];
  const days = [...new Set(range.map((stamp) => stamp.slice(0, 10)))].join(" to ");
  return {
    type: "date",
    fixedrange: false,
    range,
    tickangle: 0,
    nticks: Math.max((figure.clientWidth / 110) | 0, 4),
    tickformat: formats.find(([longest]) => until - since > longest)[1],
    title: { text: `${days} ${clock.zone}`, font: { size: 11 }, standoff: 4 },
  };
}

// Returns the colours of the blamed ranks and the picked one. Red is used only with `isAtFault`.
function highlighted(blamed, present, isAtFault = true) {
  const paints = isAtFault
    ? ["culprit", "warning", "hung", "suspect"]
    : ["failed", "optimizer", "forward", "backward"];
  const found = new Map(blamed.slice(0, 4).map((rank, place) => [rank, colour(paints[place])]));
  const picked = view.number("rank");
  if (picked !== null && !found.has(picked)) found.set(picked, colour("picked"));
  return new Map([...found].filter(([rank]) => present(rank)));
}
