"use strict";
// What the reader has chosen lives in the URL, and everything on the page is drawn from it.

let data;
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const rankCount = () => Object.keys(data.ranks.hosts).length;
const counted = (count) => count.toLocaleString("en-US");
const plural = (count, noun) => `${counted(count)} ${noun}${count === 1 ? "" : "s"}`;

// The job's text only ever reaches the page through `textContent`.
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
  // A followed link is a step in the history. A changed control only amends the present step.
  change(changes, isStep = false) {
    const next = view.read();
    for (const [name, value] of Object.entries({ show: "", ...changes })) {
      if (value === "") next.delete(name);
      else next.set(name, value);
    }
    history[isStep ? "pushState" : "replaceState"](null, "", `#${next}`);
    draw()?.scrollIntoView();
  },
};

// One offset serves the whole page: the reader's at the job's start, or none.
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
  // Milliseconds that read as the zone's own time when they are taken for UTC.
  shifted: (at) => (at + clock.offset * 60) * 1000,
  // A date drops fractions, and a float may fall just short of its whole millisecond.
  stamp: (at) => new Date(clock.shifted(at) + 0.01).toISOString().slice(0, 23).replace("T", " "),
  full: (at) => `${clock.stamp(at).slice(0, 19)} ${clock.zone}`,
};

// The unit in which values up to `largest` read best, and its size.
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
