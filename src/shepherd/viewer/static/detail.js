// The selection in full: its heading, the tabs, and the pane of the chosen tab.

function tabs() {
  const offered = { Candidates: selected()?.labels["candidate.0"], Evaluations: state.lanes.some(isTrial) };
  return Object.keys(panes).filter((name) => !(name in offered) || offered[name]);
}

function chooseTab(name) {
  state.tab = name ?? state.tab;
  writeAddress();
  drawDetail();
}

const turnTitle = ({ label, kind }) => (kind === "prompt" ? "Prompt" : { sub: "A subagent's turn", call: "Model call" }[label] ?? `Turn ${label.slice(1)}`);

function headingOf(commit, lane) {
  const total = h("span.dim");
  get("total", { seq: commit.seq }).then((usage) => fill(total, usage.calls > 0 && `So far: ${spending(usage)}`), () => {});
  const button = (text, key, action) => h("button", { title: `Key: ${key}`, onclick: () => action(commit, lane) }, text);
  const { turn, seconds } = commit;
  const took = !turn && seconds != null && `took ${seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${figure(seconds)} s`}`;
  const spent = spending((turn ?? commit).usage);
  return [
    h("div.bar.wraps", null,
      turn ? h("h2.model", null, turnTitle(turn)) : h(`h2.kind.${family(commit)}`, null, commit.kind),
      h("a.id", { href: `#${commit.id}`, title: "A link to this commit" }, commit.id.slice(0, 10)),
      h("span.dim.grow", null, [`step ${commit.step}`, took, turn?.model].filter(Boolean).join(" · ")),
      !embedded && h("div.bar", null, Object.entries(actions).map(([name, { key, open }]) => button(`${name}…`, key, open))),
    ),
    h("div.bar.spent", null, h("span.dim", null, new Date(commit.time * 1000).toLocaleString()), spent && h("span", null, `This ${turn ? "turn" : "step"}: ${spent}`), total),
  ];
}

/** The selected commit. If a whole turn is selected, that is its `turn`. */
async function selectedCommit() {
  const { step, whole, find } = state;
  const lane = selected();
  const seq = step === lane.steps ? lane.head : (await commitAt(lane, step)).seq;
  const loadTurn = async () => {
    const layout = await layoutOf(lane).promise;
    const place = layout.places[step];
    return "turn" in layout.rows[place] ? get("row", { head: lane.head, place }) : null;
  };
  const [commit, turn] = await Promise.all([get("commit", { seq, ...(find && { find }) }), whole && loadTurn()]);
  return { ...commit, turn: turn || null };
}

function drawDetail() {
  const lane = selected();
  if (!lane) return;
  if (!tabs().includes(state.tab)) state.tab = "Step";
  const [commit, tab] = [selectedCommit(), state.tab];
  const tabButton = (name, n) => h("button", { role: "tab", title: `Key: ${n + 1}`, "aria-selected": String(name === tab), onclick: () => chooseTab(name) }, name);
  fill($("tabs"), tabs().map(tabButton));
  show($("heading"), async () => headingOf(await commit, lane));
  show($("pane"), async () => panes[tab](await commit, lane)).then((isShown) => {
    if (!isShown) return;
    $("pane").scrollTop = tab === "Conversation" ? $("pane").scrollHeight : 0;
    $("pane").firstChild?.onshown?.();
    if (state.find) highlight($("pane"), state.find);
    commit.then(({ turn }) => fill($("tabs").firstChild, turn ? "Turn" : "Step"), () => {});
  });
}
