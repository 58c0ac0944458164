// The selected commit: its heading, and a pane for each tab.

const COMPARED = 400;

const panes = {
  async Step(commit) {
    const textView = ({ title, text, size }, number) => {
      const load = (offset) => get("text", { seq: commit.seq, number, offset });
      return [h("h3", null, title), paged(text, Math.min(size, 50000), size, load)];
    };
    const labels = Object.entries(commit.labels).map(([name, value]) => [h("dt", null, name), h("dd", null, value)]);
    const marks = marksFor(selected()).filter((mark) => mark.id === commit.id);
    return [
      marks.map((mark) => h("p.wrong", null, mark.text)),
      commit.texts.map(textView),
      commit.messages.map(messageView),
      commit.other != null && h("p", null, h("button", { onclick: () => go(`#${commit.other}`) }, "Go to the commit that it refers to")),
      commit.diff.files.length > 0 && [h("h3", null, "Files changed"), diffView(commit.diff)],
      labels.length > 0 && [h("h3", null, "Labels"), h("dl", null, labels)],
    ];
  },

  async Conversation(commit) {
    const load = async (skip) => {
      const { messages, earlier } = await get("conversation", { seq: commit.seq, skip });
      const above = h("div");
      const onclick = () => show(above, () => load(skip + messages.length));
      fill(above, earlier > 0 && h("button", { onclick }, `Show ${count(earlier)} earlier messages`));
      return messages.length ? [above, messages.map(messageView)] : empty("No model has been called up to this step.");
    };
    return load(0);
  },

  async Changes(commit, lane) {
    const since = lane.first < commit.step ? lane.first : 0;
    const diff = async (step) => diffView(await get("changes", { seq: commit.seq, since: step }));
    const body = h("div");
    const choices = h("select", { "aria-label": "Since", onchange: () => show(body, () => diff(+choices.value)) },
      since > 0 && h("option", { value: since }, `Since the branch began, at step ${since}`),
      h("option", { value: 0 }, "Since step 0"),
    );
    fill(body, await diff(since));
    return [h("p", null, choices), body];
  },

  async Files(commit) {
    const content = h("div.content", null, empty("Choose a file."));
    const open = (entry, path) => show(content, async () => [h("h3.path", null, path), await fileView(entry)]);
    return h("div.browser", null, h("div.tree", null, await directoryView(commit.project, "", open)), content);
  },

  async Compare(commit, lane) {
    const others = state.lanes.filter((each) => each !== lane);
    const likely = [(each) => each.name === state.against, (each) => each.start === lane.start, (each) => each.name === lane.from];
    const other = likely.map((fits) => others.find(fits)).find(Boolean) ?? others[0];
    if (!other) return empty("There is no other branch to compare with.");
    const onchange = () => {
      state.against = choices.value;
      drawDetail();
    };
    const choices = h("select", { "aria-label": "Compare with", onchange }, others.map((each) => h("option", { selected: each === other }, each.name)));
    const { shared, usage, diff } = await get("compare", { seq: lane.head, other: other.head });
    const column = async (side, spent) => {
      const last = Math.min(side.steps, shared + COMPARED);
      const rows = await Promise.all(Array.from({ length: last - shared }, (_, n) => rowAt(side, shared + 1 + n)));
      const more = last < side.steps && empty(`And ${count(side.steps - last)} more steps.`);
      const onclick = () => (state.tab = "Step");
      const steps = rows.length ? rows.map((row) => stepRow(side.name, row, { onclick })) : empty("No steps of its own.");
      return h("div.column", null, h("h3.path", null, side.name), empty(spending(spent) || "No model calls"), steps, more);
    };
    return [
      h("p", null, "With ", choices, shared < 0 ? " They share no step." : ` They part after step ${shared}.`),
      h("div.columns", null, await column(lane, usage[0]), await column(other, usage[1])),
      h("h3", null, "Files, from the left to the right"),
      diffView(diff, "Their files are the same."),
    ];
  },

  async Candidates(commit, lane) {
    const runView = (run) => h(`a.run.${run.score >= 1 ? "good" : "wrong"}`, { href: `#${run.branch}`, title: run.branch }, `${run.split} ${run.example}: ${figure(run.score)}`);
    const candidateView = ({ number, parent, hypothesis, status, reason, dev, patch, runs }) =>
      h("details.candidate", null,
        h("summary", null,
          h("b", null, number),
          h(`span.status.${status === "promoted" ? "good" : "dim"}`, null, status),
          h("meter", { value: dev ?? 0, max: Math.max(dev, 1) }),
          h("span.score", null, dev == null ? "no dev score" : `dev ${figure(dev)}`),
          h("span.said", null, parent == null ? "The baseline" : `From ${parent}: ${hypothesis}`),
        ),
        reason && h("p", null, reason),
        h("p.runs", null, runs.map(runView)),
        patch && patchView(patch),
      );
    return (await get("candidates", { seq: lane.head })).map(candidateView);
  },
};

const tabs = () => Object.keys(panes).filter((name) => name !== "Candidates" || selected()?.labels["candidate.0"]);

function chooseTab(name) {
  state.tab = name ?? state.tab;
  drawDetail();
}

function headingOf(commit, lane) {
  const total = h("span.dim");
  get("total", { seq: commit.seq }).then((usage) => fill(total, usage.calls > 0 && `So far: ${spending(usage)}`), () => {});
  const button = (text, key, action) => h("button", { title: `Key: ${key}`, onclick: () => action(commit, lane) }, text);
  const took = commit.seconds != null && `took ${commit.seconds < 1 ? `${Math.round(commit.seconds * 1000)} ms` : `${figure(commit.seconds)} s`}`;
  return [
    h("div.bar", null,
      h(`h2.kind.${family(commit)}`, null, commit.kind),
      h("a.id", { href: `#${commit.id}`, title: "A link to this commit" }, commit.id.slice(0, 10)),
      h("span.dim.grow", null, [`step ${commit.step}`, took].filter(Boolean).join(" · ")),
      !embedded && Object.entries(actions).map(([name, { key, open }]) => button(`${name}…`, key, open)),
    ),
    h("div.bar.spent", null, h("span.dim", null, new Date(commit.time * 1000).toLocaleString()), commit.usage && h("span", null, `This step: ${spending(commit.usage)}`), total),
  ];
}

async function selectedCommit() {
  const lane = selected();
  return get("commit", { seq: state.step === lane.steps ? lane.head : (await rowAt(lane, state.step)).seq });
}

function drawDetail() {
  const lane = selected();
  if (!lane) return;
  if (!tabs().includes(state.tab)) state.tab = "Step";
  const [commit, tab] = [selectedCommit(), state.tab];
  const tabButton = (name, n) => h("button", { role: "tab", title: `Key: ${n + 1}`, "aria-selected": String(name === tab), onclick: () => chooseTab(name) }, name);
  fill($("tabs"), tabs().map(tabButton));
  show($("heading"), async () => headingOf(await commit, lane));
  show($("pane"), async () => panes[tab](await commit, lane)).then(() => {
    $("pane").scrollTop = tab === "Conversation" ? $("pane").scrollHeight : 0;
  });
}
