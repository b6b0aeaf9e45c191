// The log viewer. It shows a screenful of lines at a time, so that it needs no scroll bar.

const LINES_AT_ONCE = 60;
let logs;

// The rows are stored as arrays, to keep the page small.
function namedRow([milliseconds, attempt, rank, level, text]) {
  return { at: milliseconds / 1000, attempt, rank, level, text };
}

function matchingLines() {
  const [rank, attempt, level] = ["rank", "attempt", "level"].map(view.number);
  const words = view.text("search").toLowerCase();
  return logs.rows.filter(
    (row) =>
      (attempt === null || row.attempt === attempt) &&
      (rank === null || row.rank === rank) &&
      row.level >= level &&
      (!words || row.text.toLowerCase().includes(words)),
  );
}

function leftOut() {
  if (logs.whole) return "";
  const [featured, others] = logs.quotas.map((count) => count.toLocaleString("en-US"));
  const many = rankCount() > data.featured.length;
  const kept = many
    ? `${featured} of ranks ${data.featured.join(", ")}, and ${others} of each other rank`
    : `${featured} of each rank`;
  const rank = view.number("rank") === null ? "" : ` --rank ${view.number("rank")}`;
  return ` The page holds only the last lines of the last attempts: at most ${kept}. "rankscope logs${rank}" prints them all.`;
}

function showLines(rows, start, end, moment) {
  const list = byId("lines");
  list.replaceChildren();
  let day = "";
  const addMark = () =>
    add(list, "div", `${clock.stamp(moment).slice(11)} the finding's moment`, "mark");
  rows.slice(start, end).forEach(({ at, attempt, rank, level, text }, i) => {
    const [date, time] = clock.stamp(at).split(" ");
    if (date !== day) add(list, "div", `${(day = date)} ${clock.zone}`, "day");
    if (moment && at >= moment && !(rows[start + i - 1]?.at >= moment)) addMark();
    const line = add(list, "div", "", `line level${level}`);
    add(line, "span", time);
    add(
      line,
      "span",
      [attempt !== null && `attempt ${attempt}`, rank !== null && `rank ${rank}`]
        .filter(Boolean)
        .join(" "),
    );
    add(line, "div", text);
  });
  if (moment && end >= rows.length && rows.at(-1)?.at < moment) addMark();
  const shown = Math.min(end, rows.length) - start;
  byId("count").textContent =
    `${shown < rows.length ? `${shown} of ` : ""}${plural(rows.length, "line")}.${leftOut()}`;
  const extend = (from, to) => () => showLines(rows, Math.max(from, 0), to, moment);
  Object.assign(byId("earlier"), {
    hidden: start === 0,
    onclick: extend(start - 4 * LINES_AT_ONCE, end),
  });
  Object.assign(byId("later"), {
    hidden: end >= rows.length,
    onclick: extend(start, end + 4 * LINES_AT_ONCE),
  });
}

// Shows the last lines, or those around the moment that a finding has linked to.
function drawLogs() {
  const rows = matchingLines();
  const moment = view.number("at") === null ? null : data.start + view.number("at");
  const next = moment ? rows.findIndex(({ at }) => at >= moment) : -1;
  const start = Math.max(
    moment ? (next < 0 ? rows.length : next) - 12 : rows.length - LINES_AT_ONCE,
    0,
  );
  showLines(rows, start, start + LINES_AT_ONCE, moment);
}
