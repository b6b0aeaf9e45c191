// Choosing a y axis on which neither a wide range nor a spike flattens the rest of a curve.

// The scale is logarithmic if the highest value is more than this many times the median.
const LOG_ABOVE = 20;
// How far beyond the usual values, from `low` to `high`, a spike may lie and still be on the scale.
const REACH = {
  linear: (low, high) => Math.max(20 * (high - low), 5 * Math.abs(high)),
  log: (low, high) => Math.max(2 * (high - low), 3), // In powers of ten.
};

// `lines` has each rank's values. Values outside the returned `low` and `high` are drawn as marks
// at the edge of the chart.
function fitScale(lines, unit) {
  const sorted = lines.filter((line) => line.length).map((line) => line.toSorted((a, b) => a - b));
  const outermost = (pick, share) =>
    pick(...sorted.map((line) => line[Math.round(share * (line.length - 1))]));
  const [lowest, highest] = [outermost(Math.min, 0), outermost(Math.max, 1)];
  const asked = view.text("scale");
  const isAmount = ["s", "By"].includes(unit); // Their spikes matter, so none is cut off.
  const isWide = !isAmount && highest > LOG_ABOVE * median(sorted.map(median));
  const type = lowest > 0 && (asked ? asked === "log" : isWide) ? "log" : "linear";
  const whole = { type, low: -Infinity, high: Infinity };
  if (asked || isAmount || !sorted.length) return whole;
  const place = type === "log" ? Math.log10 : Number;
  const [low, high] = [outermost(Math.min, 0.05), outermost(Math.max, 0.95)].map(place);
  const reach = REACH[type](low, high);
  const near = sorted.flat().filter((it) => place(it) >= low - reach && place(it) <= high + reach);
  const ends = [Math.min, Math.max].map((pick) => near.reduce((a, b) => pick(a, b)));
  if (!reach || (ends[0] === lowest && ends[1] === highest)) return whole;
  const room = (place(ends[1]) - place(ends[0])) / 16 || reach / 16;
  const widened = (by) => [place(ends[0]) - by, place(ends[1]) + by];
  const [bottom, top] = widened(room).map((end) => (type === "log" ? 10 ** end : end));
  return { type, range: widened(2 * room), low: bottom, high: top };
}
