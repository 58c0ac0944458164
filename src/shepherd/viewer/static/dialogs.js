// The dialogs that start runs, and those that list what can be gone back to.

/** `submit` gives what the server has done; if it throws, the dialog stays open with the error. */
function ask(title, body, verb, submit) {
  const problem = h("p.wrong", { role: "alert" });
  const button = h("button.primary", { type: "submit" }, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    try {
      report(await submit());
      $("dialog").close();
      button.disabled = false;
    } catch (error) {
      fill(problem, error.message);
      button.disabled = false;
      button.onrefused?.();
    }
  };
  const cancel = h("button", { type: "button", autofocus: true, onclick: () => $("dialog").close() }, submit ? "Cancel" : "Close");
  fill($("dialog"), h("form", { onsubmit }, h("h2", null, title), h("div.body", null, body), problem, h("div.bar.end", null, cancel, submit && button)));
  $("dialog").showModal();
  return button;
}

const undoButton = (undo) => undo && h("button", { type: "button", onclick: () => openChange(undo) }, "Undo");
const labelled = (fields) => Object.entries(fields).map(([label, field]) => h("label", null, label, field));
const noteField = (properties) => h("textarea", { rows: 3, autofocus: true, placeholder: "A message for the agent's next turn", ...properties });
const modelField = (current) => h("input", { placeholder: current ?? "As in anthropic:NAME or openai:NAME. By default, the branch's" });

function report({ done, undo }) {
  notify(done);
  $("notice").append(...nodes([undoButton(undo)]));
}

function fork(commit, lane) {
  const [note, model] = [noteField(), modelField()];
  const name = h("input", { placeholder: "By default, fork- and a number" });
  const run = h("input", { type: "checkbox", checked: true });
  const before = commit.turn?.before;
  const where = h("select", null, before && h("option", { value: before.seq }, "Before this turn, so that the model answers again"), h("option", { value: commit.seq }, "After this turn"));
  const fields = labelled({ ...(before && { Where: where }), Note: note, Model: model, Name: name });
  const title = `Fork ${lane.name} at ${before ? turnTitle(commit.turn).toLowerCase() : `step ${commit.step}`}`;
  ask(title, [fields, h("label.check", null, run, "Carry on the task, or follow up a finished agent")], "Fork", async () => {
    const made = await post("fork", { seq: +where.value, branch: lane.name, name: name.value, note: note.value, model: model.value, run: run.checked });
    await refresh();
    select(made.branch, null, { following: true });
    return made;
  });
}

function resume(lane, info) {
  const isFollowUp = info.status === "done";
  const [note, model] = [noteField({ required: isFollowUp }), modelField(info.model)];
  const number = (name, step) => h("input", { type: "number", min: 0, step, name, placeholder: info.limits[name] ?? "As it was" });
  const limits = { "Most turns": number("max_turns", 1), "Most tokens": number("max_tokens", 1), "Most seconds": number("timeout", "any"), "Most dollars": number("max_cost", "any") };
  const verb = isFollowUp ? "Follow up" : "Resume";
  ask(`${verb} ${lane.name}`, [labelled({ Note: note, Model: model }), h("div.limits", null, labelled(limits))], verb, async () => {
    const given = Object.values(limits).filter((field) => field.value !== "").map((field) => [field.name, +field.value]);
    const done = await post("resume", { branch: lane.name, note: note.value, model: model.value, ...Object.fromEntries(given) });
    await refresh();
    select(lane.name, null, { following: true });
    return done;
  });
}

const entryLine = (time, text, ...buttons) => h("div.bar.listed", null, h("span.dim", null, new Date(time * 1000).toLocaleTimeString()), h("span.words", null, text), buttons);

function formerHeads(lane) {
  const body = h("div");
  const headView = ({ seq, step, kind, text, time }) => {
    const look = () => {
      $("dialog").close();
      go(`#${seq}`);
    };
    const back = () => openChange({ action: "revert", seq, branch: lane.name });
    return entryLine(time, `Step ${step}, ${kind} ${text}`, h("button", { type: "button", onclick: look }, "Look"), h("button", { type: "button", onclick: back }, "Go back to it…"));
  };
  ask(`The former heads of ${lane.name}`, body);
  show(body, async () => (await get("former_heads", { branch: lane.name })).map(headView));
}

function actionHistory() {
  const lines = state.history.toReversed().map(({ time, done, undo }) => entryLine(time, done, undoButton(undo)));
  ask("What was done in this page", lines.length ? lines : empty("Nothing yet."));
}
