// The address after the #: a ref, and then the view, as in #fix@7?tab=Files&path=README.

const VIEW = { tab: "tab", with: "against", path: "path", find: "find", left: "left", right: "right" };

const linkTo = (name, step) => `#${encodeURIComponent(name).replaceAll("%2F", "/")}@${step}`;

function address() {
  const view = new URLSearchParams(Object.entries(VIEW).map(([name, key]) => [name, state[key]]).filter(([, value]) => value));
  view.delete("tab", "Step");
  if (state.whole && !state.turn) view.set("row", 1);
  return linkTo(state.name, state.turn ? `t${state.turn}` : state.step) + (view.size ? `?${view}` : "");
}

function writeAddress(remember = false) {
  if (location.hash !== address()) history[remember ? "pushState" : "replaceState"](null, "", address());
}

/** Go to a branch, BRANCH@N, BRANCH@tN, a commit's id, or #N for an execution. */
async function go(ref, options) {
  const [, name, isTurn, number] = ref.match(/^(.*?)(?:@(t?)(\d+))?$/s);
  const lane = laneNamed(name);
  try {
    if (lane && isTurn) {
      const turns = (await layoutOf(lane).promise).rows.filter((row) => row.turn);
      const row = turns.find((each) => each.turn === +number);
      if (!row) throw new Error(`There is no ${ref}: ${name} has ${count(turns.length)} turns.`);
      return selectRow(lane, row, options);
    }
    if (lane && +number > lane.steps) throw new Error(`There is no ${ref}: the steps of ${name} run from 0 to ${lane.steps}.`);
    if (lane) return select(name, number && +number, options);
    const place = await get("locate", { ref });
    if (!place.branch) {
      const name = (place.branch = place.id.slice(0, 10));
      state.stray = { key: `#${place.seq}`, name, head: place.seq, steps: place.step, start: 0, first: 0, depth: 0, labels: {} };
    }
    await refresh(true);
    select(place.branch, place.step, options);
  } catch (error) {
    complain(error);
  }
}

async function followLink() {
  if (location.hash.length > 1 && location.hash !== address()) {
    const [, ref, query] = location.hash.match(/^#([^?]*)\??(.*)$/s);
    const view = new URLSearchParams(query);
    for (const [name, key] of Object.entries(VIEW)) state[key] = view.get(name) ?? (key === "tab" ? "Step" : null);
    const decoded = new URLSearchParams(`ref=${ref.replaceAll("+", "%2B").replaceAll("&", "%26")}`).get("ref"); // A stray % stays.
    await go(decoded, { remember: false, ...(view.has("row") && { whole: true }), find: state.find });
  }
  if (!selected() && state.lanes.length) selectNewest();
}
