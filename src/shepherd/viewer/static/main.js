// Starting up, keeping up with the store, and the keys.

const POLL_MILLISECONDS = 400;
let lastOverview = "";
let overviewsAsked = 0;
let newest = { number: 0 }; // of the overviews that have arrived, the one that was asked for last

const redraw = eachFrame(() => {
  drawGraph();
  drawRows();
  drawBranch();
});

/** A poll's answer can be overtaken by a later one. It would hide a branch that has just been made. */
async function newestOverview() {
  const number = ++overviewsAsked;
  const overview = await get("overview");
  if (number > newest.number) newest = { number, overview };
  return newest.overview;
}

async function refresh(always = false) {
  const overview = await newestOverview();
  const text = JSON.stringify(overview);
  if (text === lastOverview && !always) return;
  lastOverview = text;
  const before = selected();
  Object.assign(state, overview, { lanes: [...arrange(overview.lanes), state.stray].filter(Boolean) });
  const project = overview.project.split("/").at(-1);
  fill($("project"), h("span", { title: overview.project }, project));
  document.title = `${plain(project)} · Shepherd`;
  resizeGraph();
  redraw();
  const lane = selected();
  if (!state.lanes.length) {
    for (const id of ["branch", "rows", "heading", "tabs"]) fill($(id));
    fill($("pane"), empty("There are no branches yet. Those of `shepherd run` and `shepherd wrap` appear here as they run."));
  } else if (!lane) {
    if (before || !location.hash) selectNewest();
  } else if (before && (lane.key !== before.key || (state.following && lane.head !== before.head))) {
    select(lane.name, state.following ? null : state.step, { following: state.following, remember: false, ...(!state.following && { whole: state.whole }) });
  }
}

function selectNewest() {
  const lane = embedded ? state.lanes[0] : state.lanes.reduce((best, each) => (each.head > best.head ? each : best));
  select(lane.name, null, { following: true, remember: false });
  if (!lane.live && lane.steps < 1000) $("graph").scrollLeft = 0; // A meta-agent's lane is far longer than its workers'.
}

/** Load again whatever failed while the server could not be reached. */
function recover() {
  if (!selected()) return followLink();
  revealInRows();
  redraw();
  drawDetail();
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
    if (connection.wasLost) {
      connection.wasLost = false;
      notify("");
      setTimeout(recover, RETRY_MILLISECONDS);
    }
  } catch (error) {
    complain(error);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

function switchTheme() {
  const current = document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  document.documentElement.dataset.theme = current === "dark" ? "light" : "dark";
  remembered("setItem", document.documentElement.dataset.theme);
}

function remembered(method, ...value) {
  try {
    return localStorage[method]("shepherd-theme", ...value);
  } catch {
    return null; // A page in a sandboxed frame has no storage.
  }
}

const toStep = (step) => select(state.name, step, { remember: false });
const toLane = (by) => select(state.lanes[state.lanes.indexOf(selected()) + by]?.name, null, { remember: false });

const keys = [
  [["j", "ArrowDown"], "The next row", () => moveInList(1)],
  [["k", "ArrowUp"], "The previous row", () => moveInList(-1)],
  [["o"], "Open the row into its commits, or close it", toggleRow],
  [["l", "ArrowRight"], "The next step", () => toStep(state.step + 1)],
  [["h", "ArrowLeft"], "The previous step", () => toStep(state.step - 1)],
  [["g", "Home"], "The first step", () => toStep(0)],
  [["G", "End"], "The last step, and follow it", () => select(state.name, null, { following: true, remember: false })],
  [["]", "J"], "The next branch", () => toLane(1)],
  [["[", "K"], "The previous branch", () => toLane(-1)],
  [["1", "2", "3", "4", "5", "6", "7"], "A tab", (key) => chooseTab(tabs()[key - 1])],
  ...(embedded ? [] : Object.entries(actions)).map(([name, { key, open }]) => [[key], name, async () => open(await selectedCommit(), selected())]),
  ...(embedded ? [] : [[["u"], "What was done, and its undoing", actionHistory]]),
  [["/"], "Search", () => $("search").select()],
  [["t"], "Light or dark", switchTheme],
  [["?"], "This list", help],
];

function help() {
  const legend = [["model", "a model call"], ["action", "a command or tool"], ["task", "a task or merge"], ["wrong", "a failure"]];
  ask("Keys", [
    h("dl", null, keys.map(([names, what]) => [h("dt", null, names.join(" ").replaceAll("Arrow", "")), h("dd", null, what)])),
    h("p", null, legend.map(([kind, what]) => [h(`span.${kind}`, null, "● "), `${what}  `])),
    h("p", null, "■ changed files  ", h("span.intervention", null, "◆ "), "an intervention"),
  ]);
}

function pressed(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || $("dialog").open) return;
  if (event.target.closest("#finder")) return searchKey(event);
  const found = !event.target.closest("input, select, textarea") && keys.find(([names]) => names.includes(event.key));
  if (!found) return;
  event.preventDefault();
  Promise.resolve(found[2](event.key)).catch(complain);
}

const theme = remembered("getItem");
if (theme) document.documentElement.dataset.theme = theme;
$("theme").onclick = switchTheme;
$("help").onclick = help;
$("history").onclick = actionHistory;
$("history").hidden = Boolean(embedded);
$("search").oninput = $("search").onfocus = search;
$("graph").onscroll = $("steps").onscroll = redraw;
document.onkeydown = pressed;
document.onpointerdown = (event) => event.target.closest("#finder") || ($("results").hidden = true);
window.onhashchange = followLink;
new ResizeObserver(() => {
  resizeGraph();
  redraw();
}).observe($("graph"));
new ResizeObserver(() => selected() && revealInRows().then(redraw)).observe($("steps"));
refresh()
  .then(followLink, complain)
  .then(() => embedded || setTimeout(poll, POLL_MILLISECONDS));
