"use strict";
// Shared helpers, and the view: the reader's choices, which are kept in the URL's fragment.

let data;
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const rankCount = () => Object.keys(data.ranks.hosts).length;
const counted = (count) => count.toLocaleString("en-US");
const plural = (count, noun) => `${counted(count)} ${noun}${count === 1 ? "" : "s"}`;

// Adds an element. The job's text is only ever set as `textContent`, so it cannot become markup.
function add(parent, tag, text = "", className = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  if (className) child.className = className;
  return child;
}

function addOptions(select, options) {
  for (const [value, text] of options) add(select, "option", text).value = value;
}

const view = {
  read: () => new URLSearchParams(location.hash.slice(1)),
  text: (name) => view.read().get(name) ?? "",
  number(name) {
    const value = parseFloat(view.text(name));
    return Math.abs(value) < 1e9 ? value : null;
  },
  get zoom() {
    const [since, until] = view.text("zoom").split("~").map(parseFloat);
    return since < until && since > -1e9 && until < 1e9 ? [since, until] : null;
  },
  // Following a link adds an entry to the browser's history. Changing a control does not.
  change(changes, addsHistory = false) {
    const next = view.read();
    for (const [name, value] of Object.entries({ show: "", ...changes })) {
      if (value === "") next.delete(name);
      else next.set(name, value);
    }
    history[addsHistory ? "pushState" : "replaceState"](null, "", `#${next}`);
    draw()?.scrollIntoView();
  },
};

// All times are shown in one zone: UTC, or the reader's offset as it was at the job's start.
const clock = {
  get local() {
    return -new Date(data.start * 1000).getTimezoneOffset();
  },
  get offset() {
    return view.text("zone") === "utc" ? 0 : clock.local;
  },
  nameOf(minutes) {
    const length = new Date(Math.abs(minutes) * 60000).toISOString().slice(11, 16);
    return minutes ? `UTC${minutes < 0 ? "-" : "+"}${length}` : "UTC";
  },
  get zone() {
    return clock.nameOf(clock.offset);
  },
  // Plotly knows no time zones, so it is given milliseconds that are shifted by the offset.
  shifted: (at) => (at + clock.offset * 60) * 1000,
  // `Date` truncates, so 0.01 is added in case a float falls just short of a whole millisecond.
  stamp: (at) => new Date(clock.shifted(at) + 0.01).toISOString().slice(0, 23).replace("T", " "),
  full: (at) => `${clock.stamp(at).slice(0, 19)} ${clock.zone}`,
};

// Returns the name and size of the unit in which values up to `largest` read best.
function scaleFor(unit, largest) {
  const steps = {
    s: [
      ["h", 3600, 7200],
      ["min", 60, 600],
      ["s", 1, 1],
      ["ms", 1e-3, 1e-3],
      ["µs", 1e-6, 1e-9],
      ["s", 1, 0],
    ],
    By: [
      ["GiB", 2 ** 30, 2 ** 33],
      ["MiB", 2 ** 20, 2 ** 20],
      ["B", 1, 0],
    ],
  };
  if (Object.hasOwn(steps, unit))
    return steps[unit].find(([, , least]) => Math.abs(largest) >= least);
  return [unit === "1" || unit.startsWith("{") ? "" : unit, 1];
}

function quantity(value, unit) {
  const [name, size] = scaleFor(unit, value);
  if (Math.abs(value / size) >= 1e12)
    return `${Number((value / size).toPrecision(4)).toExponential()} ${name}`.trim();
  const shown = Number.isInteger(value / size)
      ? (value / size).toLocaleString("en-US")
      : Number((value / size).toPrecision(unit === "s" ? 3 : 4));
  return `${shown} ${name}`.trim();
}

const median = (values) => [...values].sort((a, b) => a - b)[values.length >> 1];
const largestOf = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
