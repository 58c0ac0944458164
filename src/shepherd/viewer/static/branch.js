// The selected branch: how it stands, and what can be done to it as a whole.

const branchInfo = (lane) => cached(`${lane.key} info`, `${lane.head} ${lane.live} ${state.history.at(-1)?.time}`, () => loadBranchInfo(lane));

async function loadBranchInfo(lane) {
  return embedded || lane.key === state.stray?.key ? { status: await get("status", { seq: lane.head }) } : get("branch_status", { branch: lane.name });
}

function drawBranch() {
  const lane = selected();
  if (!lane) return;
  const info = branchInfo(lane).value ?? {};
  const isRunning = state.running.includes(lane.name);
  const stop = Object.hasOwn(state.errors, lane.name) && state.errors[lane.name];
  const status = lane.live ? "running" : stop && info.status === "unfinished" ? "stopped" : info.status;
  const shown = JSON.stringify([lane.name, lane.steps, status, info, isRunning, stop]);
  if ($("branch").shown === shown) return; // A button that is replaced loses its click.
  $("branch").shown = shown;
  const button = (text, onclick) => h("button", { onclick }, text);
  const halt = () => post("stop", { branch: lane.name }).then(() => refresh(), complain);
  const change = (action) => () => openChange({ action, seq: selected().head, branch: lane.name });
  const cause = stop || (!lane.live && info.failure);
  fill(
    $("branch"),
    h("div.bar", null,
      h("h2", { title: lane.name }, lane.name),
      h("span.dim", null, `${count(lane.steps)} steps`, status && status !== "idle" && `, ${status}`),
    ),
    cause && h(`p.cause.${lane.live ? "intervention" : "wrong"}`, null, cause),
    info.limits && h("div.bar.wraps", null,
      isRunning && button("Stop", halt),
      !lane.live && [
        ["unfinished", "failed"].includes(info.status) && button("Resume…", () => resume(selected(), info)),
        info.status === "done" && info.has_agent && button("Follow up…", () => resume(selected(), info)),
        button("Sync…", change("sync")),
        button("Discard…", change("discard")),
      ],
      info.is_applied && button("Undo apply…", change("unapply")),
      info.former_heads > 0 && button(`Former heads (${info.former_heads})`, () => formerHeads(selected())),
    ),
  );
}
