// What changes the store or the directory. Each asks first, in a dialog.

/** `submit` gives the text to report; if it throws, the dialog stays open with the error. */
function ask(title, body, verb, submit) {
  const problem = h("p.wrong", { role: "alert" });
  const button = h("button.primary", { type: "submit" }, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    try {
      notify(await submit());
      $("dialog").close();
    } catch (error) {
      fill(problem, error.message);
    }
    button.disabled = false;
  };
  const cancel = h("button", { type: "button", onclick: () => $("dialog").close() }, submit ? "Cancel" : "Close");
  fill($("dialog"), h("form", { onsubmit }, h("h2", null, title), h("div.body", null, body), problem, h("div.bar.end", null, cancel, submit && button)));
  $("dialog").showModal();
  return button;
}

function fork(commit, lane) {
  const note = h("textarea", { rows: 3, autofocus: true, placeholder: "A message for the agent's next turn" });
  const model = h("input", { placeholder: "As in anthropic:NAME or openai:NAME. By default, the branch's" });
  const name = h("input", { placeholder: "By default, fork- and a number" });
  const run = h("input", { type: "checkbox", checked: true });
  const fields = Object.entries({ Note: note, Model: model, Name: name }).map(([label, field]) => h("label", null, label, field));
  ask(`Fork ${lane.name} at step ${commit.step}`, [fields, h("label.check", null, run, "Carry on the task, or follow up a finished agent")], "Fork", async () => {
    const made = await post("fork", { seq: commit.seq, branch: lane.name, name: name.value, note: note.value, model: model.value, run: run.checked });
    await refresh();
    select(made.branch, null, { following: true });
    return made.unfinished ? `Forked ${made.branch}.` : `Forked ${made.branch}. No task was under way at that step.`;
  });
}

/** Show what the action would do to the files. The server does it only while that is still what it would do. */
function afterPreview(action, commit, title, target) {
  const body = h("div");
  const branch = () => target.value ?? target;
  let seal;
  const button = ask(title, [target instanceof Node && h("label", null, "Into", target), body], action[0].toUpperCase() + action.slice(1), async () => {
    const { done } = await post("confirm", { action, seq: commit.seq, branch: branch(), seal });
    await refresh();
    if (action !== "apply") select(branch());
    return done;
  });
  const preview = () => {
    button.disabled = true;
    const asked = branch();
    show(body, async () => {
      const found = await post("preview", { action, seq: commit.seq, branch: asked });
      const conflicts = Object.entries(found.conflicts).map(([path, why]) => h("p.wrong", null, `${path}: ${why}`));
      if (asked === branch()) [seal, button.disabled] = [found.seal, conflicts.length > 0];
      return [
        conflicts.length > 0 && [conflicts, empty(`To settle the conflicts, use \`shepherd ${action} --on-conflict\`.`)],
        diffView(found.diff, "No file of the project would change."),
        found.left_out.length > 0 && empty(`Left out: ${found.left_out.join(", ")}`),
      ];
    });
  };
  if (target instanceof Node) target.onchange = preview;
  preview();
}

function merge(commit, lane) {
  const others = state.lanes.filter((each) => each !== lane && each !== state.stray);
  if (!others.length) return notify("There is no other branch to merge into.", true);
  const target = h("select", null, others.map((each) => h("option", { selected: each.name === lane.from }, each.name)));
  afterPreview("merge", commit, `Merge ${lane.name}@${commit.step}`, target);
}

const actions = {
  Fork: { key: "f", open: fork },
  Revert: { key: "r", open: (commit, lane) => afterPreview("revert", commit, `Revert ${lane.name} to step ${commit.step}`, lane.name) },
  Merge: { key: "m", open: merge },
  Apply: { key: "a", open: (commit, lane) => afterPreview("apply", commit, `Apply ${lane.name}@${commit.step} to your directory`, lane.name) },
};
