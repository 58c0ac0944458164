// What is known of the store, and what is selected.

const RETRY_MILLISECONDS = 1000;

const state = {
  lanes: [],
  running: [],
  errors: {},
  history: [], // of the actions in this page
  name: null, // of the selected branch
  step: 0,
  whole: true, // whether the step stands for its whole row, or else that row is open
  turn: null, // the number of the selected turn, if it was chosen as one
  following: true, // whether the selection stays at the branch's head as that moves
  tab: "Step",
  against: null, // the name of the branch that it is compared with
  path: null, // of the file that is open
  find: null, // the text that a search has led here
  left: null, // the names of the evaluations that are compared
  right: null,
  stray: null, // the lane of a selected commit that is on no branch
};
const loaded = new Map();

const laneNamed = (name) => state.lanes.find((lane) => lane.name === name);
const selected = () => laneNamed(state.name);

/** Each fork comes after the branch that made it. */
function arrange(lanes) {
  const forks = new Map(lanes.map((lane) => [lane.name, []]));
  const seen = new Set();
  const tops = [];
  for (const lane of lanes) {
    (seen.has(lane.from) ? forks.get(lane.from) : tops).push(lane);
    seen.add(lane.name);
  }
  const ordered = [];
  const todo = tops.reverse().map((lane) => ({ ...lane, depth: 0 }));
  for (let lane; (lane = todo.pop()); ) {
    ordered.push(lane);
    todo.push(...forks.get(lane.name).reverse().map((fork) => ({ ...fork, depth: lane.depth + 1 })));
  }
  return ordered;
}

/** The value that was last loaded under `key`. If that is not of this `version`, it is loaded again meanwhile.
 * A load that failed is tried again a little later. */
function cached(key, version, load) {
  const entry = loaded.get(key) ?? {};
  if (entry.version !== version) {
    if (loaded.size > 3000) loaded.delete(loaded.keys().next().value);
    loaded.set(key, entry);
    entry.version = version;
    entry.promise = load().then((value) => {
      if (entry.version === version) entry.value = value;
      redraw();
      return value;
    });
    entry.promise.catch((error) => {
      complain(error);
      setTimeout(() => {
        if (entry.version === version) entry.version = undefined;
        redraw();
      }, RETRY_MILLISECONDS);
    });
  }
  return entry;
}

function stretchOf(lane, stretch) {
  const last = Math.min(lane.steps, (stretch + 1) * STRETCH - 1);
  return cached(`${lane.key} ${stretch}`, last, () => get("steps", { head: lane.head, stretch }));
}

/** The steps of each row, and in `places` the row of each step. */
function layoutOf(lane) {
  return cached(`${lane.key} layout`, lane.head, async () => {
    const rows = await get("layout", { head: lane.head });
    const places = [];
    rows.forEach((row, place) => row.steps.forEach((step) => (places[step] = place)));
    return { rows, places };
  });
}

const briefsOf = (lane, stretch) => cached(`${lane.key} rows ${stretch}`, lane.head, () => get("rows", { head: lane.head, stretch }));

/** The commits of these steps, as far as they have arrived. */
function commitsOf(lane, first, last) {
  const rows = [];
  last = Math.min(last, lane.steps);
  for (let stretch = Math.floor(Math.max(first, 0) / STRETCH); stretch * STRETCH <= last; stretch++) {
    rows.push(...(stretchOf(lane, stretch).value ?? []).filter((row) => row.step >= first && row.step <= last));
  }
  return rows;
}

const commitAt = async (lane, step) => (await stretchOf(lane, Math.floor(step / STRETCH)).promise)[step % STRETCH];

/** What the branch that made this one has recorded about others: findings, interventions and scores. */
function marksFor(lane) {
  const maker = laneNamed(lane.from);
  if (!maker) return [];
  const version = `${maker.head} ${state.lanes.length} ${maker.live}`;
  return cached(`${maker.key} marks`, version, () => get("marks", { head: maker.head })).value ?? [];
}

/** Without a step, the row of the branch's head is selected. */
function select(name, step, { following = false, remember = true, whole = step == null, turn = null, find = null } = {}) {
  const lane = laneNamed(name);
  if (!lane) return;
  step = Math.max(0, Math.min(step ?? lane.steps, lane.steps));
  Object.assign(state, { name, step, whole, turn, find, following: following || (lane.live && step === lane.steps) });
  writeAddress(remember);
  drawBranch();
  revealInGraph();
  revealInRows();
  redraw();
  drawDetail();
}
