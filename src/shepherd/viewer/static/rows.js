// The list of the selected branch's rows: its turns, and what else was done. The row of a selected commit is open,
// and shows its commits. Only what is in view exists.

const ROW = 42;
const STEP = 26;

function stepRow(name, row, properties = {}) {
  const mark = h(`span.kind.${family(row)}`, null, row.kind);
  return h("a.step", { href: linkTo(name, row.step), title: row.text, ...properties }, h("span.number", null, row.step), mark, h("span.said", null, row.text));
}

/** Where each row lies, given which one is open. */
function geometry(layout) {
  const chosen = layout.places[state.step] ?? layout.rows.length - 1;
  const open = state.whole ? [] : layout.rows[chosen].steps;
  const top = (place) => place * ROW + (place > chosen ? open.length * STEP : 0);
  const placeAt = (y) => Math.floor((y > top(chosen) ? Math.max(y - open.length * STEP, top(chosen)) : y) / ROW);
  return { chosen, open, top, placeAt, height: top(layout.rows.length) };
}

async function revealInRows() {
  const layout = await layoutOf(selected()).promise.catch(() => null);
  if (!layout) return;
  const { chosen, open, top, height } = geometry(layout);
  const [start, size] = state.whole ? [top(chosen), ROW] : [top(chosen) + ROW + open.indexOf(state.step) * STEP, STEP];
  const view = $("steps");
  $("rows").style.height = `${height}px`;
  view.scrollTop = Math.min(state.whole ? start : start - ROW, Math.max(view.scrollTop, start + size - view.clientHeight));
}

function selectRow(lane, row, options) {
  select(lane.name, row.step, { whole: true, turn: row.turn, ...options });
}

/** Move by rows, or within an open row by its commits. */
async function moveInList(by) {
  const lane = selected();
  const layout = await layoutOf(lane).promise;
  const { chosen, open } = geometry(layout);
  const step = open[open.indexOf(state.step) + by];
  if (step != null) select(lane.name, step, { remember: false });
  else if (layout.rows[chosen + by]) selectRow(lane, layout.rows[chosen + by], { remember: false });
}

async function toggleRow() {
  const lane = selected();
  const layout = await layoutOf(lane).promise;
  const row = layout.rows[geometry(layout).chosen];
  if (state.whole) select(lane.name, row.steps[0], { remember: false });
  else selectRow(lane, row, { remember: false });
}

/** A row's label, and in two lines what was said, done and changed. */
function briefView(brief) {
  const did = brief.did && h(`span.did${brief.wrong ? ".wrong" : ""}`, null, brief.did);
  const changed = brief.changed && h("span.changed", null, brief.changed);
  const [first, ...second] = [brief.said && h("span.said", null, brief.said), did, changed].filter(Boolean);
  return [
    h(`span.label.${brief.label === "user" ? "good" : family(brief)}`, { style: { marginLeft: `${6 + (brief.depth ?? 0) * 22}px` } }, brief.label),
    h("div.lines", null, h("div.line", null, first), h("div.line", null, second)),
  ];
}

function rowView(lane, row, brief, isChosen, top) {
  const isOpen = isChosen && !state.whole;
  const toggle = (event) => {
    event.stopPropagation();
    if (isOpen) selectRow(lane, row);
    else select(lane.name, row.steps[0]);
  };
  const properties = {
    style: { top: `${top}px` },
    title: [brief.said, brief.did, brief.changed].filter(Boolean).join("\n"),
    "aria-current": isChosen && state.whole,
    "data-inherited": brief.seq <= lane.start,
    onpointerdown: (event) => event.button || selectRow(lane, row),
  };
  return h("div.row", properties,
    briefView(brief),
    h("button.toggle", { "aria-expanded": String(isOpen), "aria-label": "Commits", title: "Its commits (o)", onpointerdown: toggle }, `${row.steps.length} ${isOpen ? "▾" : "▸"}`),
  );
}

function drawRows() {
  const lane = selected();
  const layout = lane && layoutOf(lane).value;
  if (!layout) return lane && fill($("rows"));
  const { chosen, open, top, placeAt, height } = geometry(layout);
  const [from, to] = [$("steps").scrollTop - 100, $("steps").scrollTop + $("steps").clientHeight + 100];
  const drawn = [];
  for (let place = Math.max(placeAt(from), 0); place <= Math.min(placeAt(to), layout.rows.length - 1); place++) {
    const brief = briefsOf(lane, Math.floor(place / STRETCH)).value?.[place % STRETCH];
    if (brief) drawn.push(rowView(lane, layout.rows[place], brief, place === chosen, top(place)));
    if (place !== chosen) continue;
    for (const [n, step] of open.entries()) {
      const y = top(place) + ROW + n * STEP;
      const [commit] = y >= from && y <= to ? commitsOf(lane, step, step) : [];
      const onpointerdown = (event) => event.button || select(lane.name, step);
      const onclick = (event) => event.preventDefault(); // Its link would put the tab back.
      if (commit) drawn.push(stepRow(lane.name, commit, { style: { top: `${y}px` }, "aria-current": step === state.step, onpointerdown, onclick }));
    }
  }
  $("rows").style.height = `${height}px`;
  fill($("rows"), drawn);
}
