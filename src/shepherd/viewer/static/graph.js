// The branch graph: a lane for each branch, with its steps from left to right. Only what is in view is loaded or drawn.

const LANE = 26;
const MARGIN = 18;
const TAIL = 230; // room for the scores after a lane's head

const namesWidth = () => $("names").offsetWidth;

function scale() {
  const longest = state.lanes.reduce((most, lane) => Math.max(most, lane.steps), 1);
  const gap = Math.max(12, Math.min(30, Math.floor(($("graph").clientWidth - namesWidth() - MARGIN - TAIL) / longest)));
  return { gap, width: namesWidth() + MARGIN + longest * gap + TAIL };
}

function resizeGraph() {
  Object.assign($("extent").style, { width: `${scale().width}px`, height: `${state.lanes.length * LANE + 12}px` });
}

function revealInGraph() {
  const view = $("graph");
  const top = state.lanes.indexOf(selected()) * LANE;
  const left = state.step * scale().gap;
  const room = view.clientWidth - namesWidth() - MARGIN;
  view.scrollTop = Math.min(top, Math.max(view.scrollTop, top + LANE + 12 - view.clientHeight));
  if (left < view.scrollLeft || left > view.scrollLeft + room - 20) view.scrollLeft = left - room + Math.min(TAIL, room / 2);
}

function family(row) {
  if (row.wrong) return "wrong";
  if (row.kind === "inject" || row.kind === "intercept") return "intervention";
  const stem = row.kind.split(".")[0];
  return { model: "model", task: "task", merge: "task", wrap: "task", import: "task", scope: "meta", value: "meta", detach: "meta" }[stem] ?? "action";
}

function badges(lane) {
  const { reward, score, advantage, optimized } = lane.labels;
  const run = marksFor(lane).find((mark) => mark.branch === lane.name && mark.score != null);
  const credit = advantage?.suffix ?? advantage?.prefix;
  const parts = [advantage?.prefix, advantage?.suffix].filter((each) => each != null).map(signed);
  return [
    reward != null && [`reward ${figure(reward)}`, ""],
    (score ?? run) != null && [`score ${figure(score ?? run.score)}`, ""],
    parts.length > 0 && [`advantage ${parts.join(" then ")}`, credit > 0 ? "good" : credit < 0 ? "wrong" : ""],
    optimized && [`best ${figure(optimized.best)}, test ${figure(optimized.test)}`, "good"],
    lane.labels["candidate.0"] && ["candidates", ""],
    lane.live && ["running", "good"],
  ].filter(Boolean);
}

function dot(lane, row, x, y, changed) {
  const kind = family(row);
  const shape =
    kind === "intervention"
      ? h("path", { d: `M${x} ${y - 7}l7 7l-7 7l-7 -7z` })
      : changed
        ? h("rect", { x: x - 5, y: y - 5, width: 10, height: 10, rx: 2 })
        : h("circle", { cx: x, cy: y, r: row.kind.endsWith(".intent") || kind === "meta" ? 3 : 4.5 });
  const target = h("rect.target", { x: x - 6, y: y - LANE / 2, width: 12, height: LANE });
  const title = h("title", null, `${lane.name}@${row.step} ${row.kind} ${row.text}`);
  return h(`g.dot.${kind}`, { "data-seq": row.seq, onpointerdown: () => select(lane.name, row.step) }, title, target, shape);
}

function curve(from, to, kind) {
  const bend = Math.min(12, Math.abs(to.x - from.x));
  const path = kind === "merge"
    ? `M${from.x} ${from.y}H${to.x - bend}Q${to.x} ${from.y} ${to.x} ${from.y + Math.sign(to.y - from.y) * 10}V${to.y}`
    : `M${from.x} ${from.y}V${to.y - Math.sign(to.y - from.y) * 10}Q${from.x} ${to.y} ${from.x + bend} ${to.y}H${to.x}`;
  return h(`path.edge.${kind}`, { d: from.y === to.y ? `M${from.x} ${from.y}H${to.x}` : path });
}

function drawGraph() {
  const view = $("graph");
  const { gap } = scale();
  const top = Math.floor(view.scrollTop / LANE);
  const lanes = state.lanes.slice(top, top + Math.ceil(view.clientHeight / LANE) + 1);
  const first = Math.max(0, Math.floor(view.scrollLeft / gap) - 2);
  const last = first + Math.ceil(view.clientWidth / gap);
  const xOf = (step) => MARGIN + step * gap - view.scrollLeft;
  const yOf = (lane) => (top + lanes.indexOf(lane) + 0.5) * LANE + 6 - view.scrollTop;

  // A commit is drawn once: on a lane that made it, or else on the first in view that has it.
  const rows = new Map(lanes.map((lane) => [lane, commitsOf(lane, first, last)]));
  const places = new Map();
  for (const own of [true, false]) {
    for (const [lane, found] of rows) {
      for (const row of found) {
        if (!places.has(row.seq) && (!own || row.seq > lane.start)) places.set(row.seq, { lane, row, x: xOf(row.step), y: yOf(lane) });
      }
    }
  }
  const edges = [];
  const dots = [];
  const notes = [];
  const flag = (mark, x, y) => h(`text.mark.${mark.wrong ? "wrong" : "intervention"}`, { x, y: y - 7 }, h("title", null, mark.text), mark.label);
  for (const place of places.values()) {
    const { lane, row, x, y } = place;
    const parent = places.get(row.parent);
    if (parent) edges.push(curve(parent, place, "line"));
    if (row.kind === "merge" && places.has(row.other)) edges.push(curve(places.get(row.other), place, "merge"));
    dots.push(dot(lane, row, x, y, parent && parent.row.tree !== row.tree));
    notes.push(marksFor(lane).filter((mark) => mark.id === row.id).slice(0, 1).map((mark) => flag(mark, x, y)));
  }
  for (const lane of lanes) {
    const y = yOf(lane);
    const head = places.get(lane.head);
    const end = { x: xOf(lane.steps) + 10, y };
    if (head && head.lane !== lane) edges.push(curve(head, end, "line"));
    if (lane.steps < first) edges.push(h("text.badge", { x: 6, y: y + 4 }, `← ends at step ${lane.steps}`));
    const begun = rows.get(lane).find((row) => row.seq > lane.start);
    notes.push(marksFor(lane).filter((mark) => begun && mark.branch === lane.name && mark.label).map((mark) => flag(mark, xOf(begun.step), y)));
    let x = Math.max(end.x + 4, lane.steps < first ? 130 : 0);
    for (const [text, kind] of badges(lane)) {
      notes.push(h(`text.badge.${kind}`, { x, y: y + 4 }, text));
      x += text.length * 6.4 + 10;
    }
  }
  const current = rows.get(selected())?.find((row) => row.step === state.step);
  const ring = current && h("circle.ring", { cx: xOf(current.step), cy: places.get(current.seq).y, r: 9 });
  const band = rows.has(selected()) && h("rect.band", { x: 0, y: yOf(selected()) - LANE / 2, width: view.clientWidth, height: LANE });
  Object.assign($("window").style, { width: `${view.clientWidth}px`, height: `${view.clientHeight}px` });
  fill($("drawing"), band, edges, dots, notes, ring);
  fill($("names"), lanes.map((lane) => laneName(lane, yOf(lane) - LANE / 2)));
  view.setAttribute("aria-busy", lanes.some((lane) => lane.steps >= first && !rows.get(lane).length));
}

function laneName(lane, top) {
  const style = { top: `${top}px`, paddingLeft: `${12 + Math.min(lane.depth, 6) * 12}px` };
  const short = lane.depth && lane.name.startsWith(`${lane.from}/`) ? lane.name.slice(lane.from.length) : lane.name;
  const properties = { href: `#${lane.name}`, onclick: (event) => event.preventDefault() || event.detail || select(lane.name), title: lane.name, "aria-current": lane.name === state.name, style };
  return h("a", { ...properties, onpointerdown: (event) => event.button || select(lane.name) }, short);
}
