// The list of the selected branch's steps. Only the rows in view exist.

const ROW = 26;

function stepRow(name, row, properties = {}) {
  const mark = h(`span.kind.${family(row)}`, null, row.kind);
  return h("a.step", { href: linkTo(name, row.step), title: row.text, ...properties }, h("span.number", null, row.step), mark, h("span.said", null, row.text));
}

function revealInSteps() {
  const view = $("steps");
  $("rows").style.height = `${(selected().steps + 1) * ROW}px`;
  view.scrollTop = Math.min(state.step * ROW, Math.max(view.scrollTop, (state.step + 1) * ROW - view.clientHeight));
}

function drawSteps() {
  const lane = selected();
  if (!lane) return;
  const first = Math.floor($("steps").scrollTop / ROW);
  const rows = rowsOf(lane, first - 5, first + Math.ceil($("steps").clientHeight / ROW) + 5);
  $("rows").style.height = `${(lane.steps + 1) * ROW}px`;
  const placed = (row) => ({
    style: { top: `${row.step * ROW}px` },
    "aria-current": row.step === state.step,
    "data-inherited": row.seq <= lane.start,
    onpointerdown: (event) => event.button || select(lane.name, row.step),
  });
  fill($("rows"), rows.map((row) => stepRow(lane.name, row, placed(row))));
}

function drawBranch() {
  const lane = selected();
  if (!lane) return;
  const isRunning = state.running.includes(lane.name);
  const status = lane.live ? "running" : cached(`${lane.key} status`, lane.head, () => get("status", { seq: lane.head })).value;
  const canResume = !embedded && !isRunning && ["unfinished", "failed"].includes(status) && lane !== state.stray;
  const shown = JSON.stringify([lane.name, lane.steps, status, isRunning, state.errors[lane.name]]);
  if ($("branch").shown === shown) return; // A button that is replaced loses its click.
  $("branch").shown = shown;
  const act = (name) => () => post(name, { branch: lane.name }).then(() => refresh(), (error) => notify(error.message, true));
  const error = Object.hasOwn(state.errors, lane.name) && state.errors[lane.name];
  fill(
    $("branch"),
    h("div.bar", null,
      h("h2", { title: lane.name }, lane.name),
      h("span.dim", null, `${count(lane.steps)} steps`, status && status !== "idle" && `, ${status}`),
      isRunning && h("button", { onclick: act("stop") }, "Stop"),
      canResume && h("button", { onclick: act("resume"), title: "Carry on its unfinished task" }, "Resume"),
    ),
    error && h("p.wrong", null, error),
  );
}
