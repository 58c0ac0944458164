// A pane for each tab.

const COMPARED = 400;

function processesView(processes) {
  const processView = ({ command, is_kept, fate }) => h("p.process", null, h("span.path", null, command), h(`span.${is_kept ? "good" : "intervention"}`, null, fate));
  return processes.length > 0 && [h("h3", null, "Live processes"), processes.map(processView)];
}

function turnView({ turn, processes }, lane) {
  const effectView = ({ text, output, step, wrong }) =>
    h("div.effect", null,
      h(`a.path.${wrong ? "wrong" : "action"}`, { href: step != null && linkTo(lane.name, step), title: "Open its commit" }, text),
      output && h("pre", null, output),
    );
  return [
    turn.said && [h("h3", null, "Said"), h("p", null, turn.said)],
    turn.effects.length > 0 && [h("h3", null, "Did"), turn.effects.map(effectView)],
    turn.more > 0 && empty(`And ${count(turn.more)} more, which its commits show.`),
    turn.diff && [h("h3", null, "Changed"), diffView(turn.diff)],
    processesView(processes),
  ];
}

const panes = {
  async Step(commit, lane) {
    if (commit.turn) return turnView(commit, lane);
    const textView = ({ title, text, size, offset }, number) => {
      const load = (offset) => get("text", { seq: commit.seq, number, offset });
      return [h("h3", null, title), paged(text, offset, offset + [...text].length, size, load)];
    };
    const labels = Object.entries(commit.labels).map(([name, value]) => [h("dt", null, name), h("dd", null, value)]);
    const marks = marksFor(selected()).filter((mark) => mark.id === commit.id);
    return [
      marks.map((mark) => h("p.wrong", null, mark.text)),
      commit.texts.map(textView),
      commit.messages.map(messageView),
      commit.other != null && h("p", null, h("button", { onclick: () => go(`#${commit.other}`) }, "Go to the commit that it refers to")),
      commit.diff.files.length > 0 && [h("h3", null, "Files changed"), diffView(commit.diff)],
      processesView(commit.processes),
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

  Files: filesPane,

  async Compare(commit, lane) {
    const others = state.lanes.filter((each) => each !== lane);
    const likely = [(each) => each.name === state.against, (each) => each.start === lane.start, (each) => each.name === lane.from];
    const other = likely.map((fits) => others.find(fits)).find(Boolean) ?? others[0];
    if (!other) return empty("There is no other branch to compare with.");
    const onchange = () => {
      state.against = choices.value;
      writeAddress();
      drawDetail();
    };
    const choices = h("select", { "aria-label": "Compare with", onchange }, others.map((each) => h("option", { selected: each === other }, each.name)));
    const { shared, usage, diff } = await get("compare", { seq: lane.head, other: other.head });
    const column = async (side, spent) => {
      const { rows } = await layoutOf(side).promise;
      const own = [...rows.keys()].filter((place) => rows[place].steps.at(-1) > shared);
      const view = async (place) => {
        const brief = (await briefsOf(side, Math.floor(place / STRETCH)).promise)[place % STRETCH];
        return h("a.row", { href: `${linkTo(side.name, rows[place].step)}?row` }, briefView(brief));
      };
      const steps = own.length ? await Promise.all(own.slice(0, COMPARED).map(view)) : empty("No steps of its own.");
      const more = own.length > COMPARED && empty(`And ${count(own.length - COMPARED)} more rows.`);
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

  Evaluations: evaluationsPane,
};
