// The dialog of a change to a branch or to your directory. It shows what would happen, and keeps that up to date.
// The server makes the change only while that is still what would happen.

const PREVIEW_MILLISECONDS = 1500;

// For each change: its button, its title, and where it can conflict, the names of the two sides.
const CHANGES = {
  revert: ["Revert", ({ branch }) => `Revert ${branch}`],
  merge: ["Merge", () => "Merge", ["the target", "the merged branch"]],
  sync: ["Sync", ({ branch }) => `Bring your directory's changes into ${branch}`, ["the branch", "your directory"]],
  apply: ["Apply", ({ branch }) => `Apply ${branch} to your directory`, ["your directory", "the branch"]],
  unapply: ["Take back", ({ branch }) => `Take back the latest apply of ${branch}`, ["your directory", "what was there before"]],
  discard: ["Discard", ({ branch }) => `Discard ${branch}`],
  restore: ["Bring back", ({ branch }) => `Bring back ${branch}`],
  git_branch: ["Make Git branch", ({ branch }) => `Make a Git branch of ${branch}`],
  delete_git_branch: ["Delete", ({ name }) => `Delete the Git branch ${name}`],
};

function previewView(found) {
  return [
    found.notes.map((note) => h("p", null, note)),
    Object.entries(found.conflicts).map(([path, why]) => h("p.wrong", null, `${path}: ${why}`)),
    diffView(found.diff, "No file of the project would change."),
    found.left_out.length > 0 && empty(`Left out: ${found.left_out.join(", ")}`),
  ];
}

/** `fields` are further controls, by label. Each has the `name` of the argument that it sets. */
function openChange(change, title, fields = {}) {
  const [verb, titleOf, sides] = CHANGES[change.action];
  const choices = sides && { raise: "Choose how…", ours: `Keep the side of ${sides[0]}`, theirs: `Take the side of ${sides[1]}`, mark: "Write both sides, with markers to edit" };
  const settle = h("select", { name: "on_conflict" }, Object.entries(choices ?? { raise: "" }).map(([value, text]) => h("option", { value }, text)));
  const settling = h("label", { hidden: true }, "Settle the conflicts", settle);
  if (change.action === "git_branch") fields = { "Git branch": h("input", { name: "name", required: true, value: change.name || `agent/${change.branch}` }) };
  const controls = [...Object.values(fields), settle];
  const asked = () => ({ ...change, ...Object.fromEntries(controls.map((each) => [each.name, each.value])) });
  const toGit = () => openChange({ ...change, action: "git_branch" });
  const instead = change.action === "apply" && h("p", null, h("button", { type: "button", onclick: toGit }, "Make a Git branch instead…"));
  const [body, changed] = [h("div", null, empty("Looking…")), h("p.intervention", { role: "status" })];
  let seal, timer;
  let looks = 0;

  const button = ask(title ?? titleOf(change), [labelled(fields), instead, settling, changed, body], verb, async () => {
    const done = await post("confirm", { ...asked(), seal });
    await refresh();
    if (["revert", "merge", "sync", "restore"].includes(change.action)) select(asked().branch);
    return done;
  });

  async function look(isAsked) {
    clearTimeout(timer);
    const [turn, started] = [++looks, performance.now()];
    if (isAsked) button.disabled = true;
    const found = await post("preview", asked()).catch((error) => ({ error }));
    if (turn !== looks || !body.isConnected || !$("dialog").open) return;
    if (isAsked || found.seal !== seal) {
      const hasConflicts = Object.keys(found.conflicts ?? {}).length > 0;
      fill(changed, !isAsked && seal && found.seal && "The files have changed since this was opened. This is the new diff.");
      fill(body, found.error ? h("p.wrong", null, found.error.message) : previewView(found));
      seal = found.seal;
      settling.hidden = !hasConflicts && settle.value === "raise";
      button.disabled = Boolean(found.error) || (hasConflicts && settle.value === "raise");
    }
    // A look at a sync records the directory, so that one is repeated only after a refusal.
    if (change.action !== "sync") timer = setTimeout(look, Math.max(PREVIEW_MILLISECONDS, 10 * (performance.now() - started)));
  }

  for (const control of controls.filter((each) => each.tagName === "SELECT")) control.onchange = () => look(true);
  button.onrefused = () => look();
  look(true);
}

function merge(commit, lane) {
  const others = state.lanes.filter((each) => each !== lane && each.key !== state.stray?.key);
  if (!others.length) return notify("There is no other branch to merge into.", true);
  const target = h("select", { name: "branch" }, others.map((each) => h("option", { selected: each.name === lane.from }, each.name)));
  openChange({ action: "merge", seq: commit.seq }, `Merge ${lane.name}@${commit.step}`, { Into: target });
}

const actions = {
  Fork: { key: "f", open: fork },
  Revert: { key: "r", open: ({ seq, step }, { name }) => openChange({ action: "revert", seq, branch: name }, `Revert ${name} to step ${step}`) },
  Merge: { key: "m", open: merge },
  Apply: { key: "a", open: ({ seq, step }, { name }) => openChange({ action: "apply", seq, branch: name }, `Apply ${name}@${step} to your directory`) },
};
