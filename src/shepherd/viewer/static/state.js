// What is known of the store, and what is selected.

const state = {
  lanes: [],
  running: [],
  errors: {},
  name: null, // of the selected branch
  step: 0,
  following: true, // whether the selection stays at the branch's head as that moves
  tab: "Step",
  against: null, // the name of the branch that it is compared with
  stray: null, // the lane of a selected commit that is on no branch
};
const loaded = new Map();

const laneNamed = (name) => state.lanes.find((lane) => lane.name === name);
const selected = () => laneNamed(state.name);
const linkTo = (name, step) => `#${encodeURIComponent(name).replaceAll("%2F", "/")}@${step}`;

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

/** The value that was last loaded under `key`. If that is not of this `version`, it is loaded again meanwhile. */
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
    entry.promise.catch((error) => notify(error.message, true));
  }
  return entry;
}

function stretchOf(lane, stretch) {
  const last = Math.min(lane.steps, (stretch + 1) * STRETCH - 1);
  return cached(`${lane.key} ${stretch}`, last, () => get("steps", { head: lane.head, stretch }));
}

/** The rows of these steps, as far as they have arrived. */
function rowsOf(lane, first, last) {
  const rows = [];
  last = Math.min(last, lane.steps);
  for (let stretch = Math.floor(Math.max(first, 0) / STRETCH); stretch * STRETCH <= last; stretch++) {
    rows.push(...(stretchOf(lane, stretch).value ?? []).filter((row) => row.step >= first && row.step <= last));
  }
  return rows;
}

const rowAt = async (lane, step) => (await stretchOf(lane, Math.floor(step / STRETCH)).promise)[step % STRETCH];

/** What the branch that made this one has recorded about others: findings, interventions and scores. */
function marksFor(lane) {
  const maker = laneNamed(lane.from);
  if (!maker) return [];
  const version = `${maker.head} ${state.lanes.length} ${maker.live}`;
  return cached(`${maker.key} marks`, version, () => get("marks", { head: maker.head })).value ?? [];
}

function select(name, step, { following = false, remember = true } = {}) {
  const lane = laneNamed(name);
  if (!lane) return;
  step = Math.max(0, Math.min(step ?? lane.steps, lane.steps));
  Object.assign(state, { name, step, following: following || (lane.live && step === lane.steps) });
  const link = linkTo(name, step);
  if (location.hash !== link) history[remember ? "pushState" : "replaceState"](null, "", link);
  drawBranch();
  revealInGraph();
  revealInSteps();
  redraw();
  drawDetail();
}

/** Go to a branch, BRANCH@N, a commit's id, or #N for an execution. */
async function go(ref, options) {
  const [, name, step] = ref.match(/^(.*?)(?:@(\d+))?$/s);
  if (laneNamed(name)) return select(name, step && +step, options);
  try {
    const place = await get("locate", { ref });
    if (!place.branch) {
      const name = (place.branch = place.id.slice(0, 10));
      state.stray = { key: `#${place.seq}`, name, head: place.seq, steps: place.step, start: 0, first: 0, depth: 0, labels: {} };
    }
    await refresh(true);
    select(place.branch, place.step, options);
  } catch (error) {
    notify(error.message, true);
  }
}
