// The flame graph: each frame is as wide as its share of a step, above the frames that it calls.

function addFlame(parent, frame, whole, path) {
  const box = add(parent, "div", "", "flame");
  box.style.width = `${(100 * frame.share) / whole}%`;
  const place = frame.place ?? "";
  const isTopLevel = frame.name === "<module>";
  const name = frame.kind === "own" ? `${isTopLevel ? "" : frame.name} ${place}` : frame.name;
  const bar = add(box, "button", name.trim(), frame.kind);
  const text = [frame.name, place, `${(100 * frame.share).toFixed(1)}% of a step`];
  bar.setAttribute("aria-label", text.filter(Boolean).join(", "));
  bar.onpointermove = (event) => showTooltip(text.filter(Boolean).join("\n"), event);
  bar.onpointerleave = () => lastPointer === "touch" || hideTooltip();
  bar.onclick = () => view.change({ frame: path.join(".") });
  return add(box, "div", "", "callees");
}

function addCallees(row, frame, path) {
  (frame.children ?? []).forEach((child, i) =>
    addCallees(addFlame(row, child, frame.share, [...path, i]), child, [...path, i]),
  );
}

function drawFlame(figure) {
  const rank = Object.hasOwn(data.flames, view.text("rank")) ? view.text("rank") : "";
  const { samples, root } = data.flames[rank];
  figure.replaceChildren();
  const caption = add(figure, "figcaption");
  add(caption, "b", `${rank ? `Rank ${rank}` : "All ranks"}, ${plural(samples, "sample")}`);
  addLegend(caption, [
    ["your code", colour("slowed")],
    ["a library", colour("starting")],
    ["waiting", colour("waiting")],
  ]);
  // The chosen frame fills the width, below its callers.
  let [frame, path] = [root, []];
  let row = addFlame(figure, frame, frame.share, path);
  for (const index of view.text("frame").match(/\d+/g) ?? []) {
    if (!frame.children?.[index]) break;
    [frame, path] = [frame.children[index], [...path, index]];
    row = addFlame(row, frame, frame.share, path);
  }
  addCallees(row, frame, path);
}
