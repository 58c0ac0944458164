// The selected branch: how it stands, and what can be done to it as a whole.

const standingOf = (lane) => cached(`${lane.key} standing`, `${lane.head} ${lane.live} ${state.history.at(-1)?.time}`, () => loadStanding(lane));

async function loadStanding(lane) {
  return embedded || lane.key === state.stray?.key ? { status: await get("status", { seq: lane.head }) } : get("standing", { branch: lane.name });
}

function drawBranch() {
  const lane = selected();
  if (!lane) return;
  const standing = standingOf(lane).value ?? {};
  const isRunning = state.running.includes(lane.name);
  const stop = Object.hasOwn(state.errors, lane.name) && state.errors[lane.name];
  const status = lane.live ? "running" : stop && standing.status === "unfinished" ? "stopped" : standing.status;
  const shown = JSON.stringify([lane.name, lane.steps, status, standing, isRunning, stop]);
  if ($("branch").shown === shown) return; // A button that is replaced loses its click.
  $("branch").shown = shown;
  const button = (text, onclick) => h("button", { onclick }, text);
  const halt = () => post("stop", { branch: lane.name }).then(() => refresh(), complain);
  const change = (action) => () => openChange({ action, seq: selected().head, branch: lane.name });
  const cause = stop || (!lane.live && standing.failure);
  fill(
    $("branch"),
    h("div.bar", null,
      h("h2", { title: lane.name }, lane.name),
      h("span.dim", null, `${count(lane.steps)} steps`, status && status !== "idle" && `, ${status}`),
    ),
    cause && h(`p.cause.${lane.live ? "intervention" : "wrong"}`, null, cause),
    standing.limits && h("div.bar.wraps", null,
      isRunning && button("Stop", halt),
      !lane.live && [
        ["unfinished", "failed"].includes(standing.status) && button("Resume…", () => resume(selected(), standing)),
        standing.status === "done" && standing.has_agent && button("Follow up…", () => resume(selected(), standing)),
        button("Sync…", change("sync")),
        button("Discard…", change("discard")),
      ],
      standing.is_applied && button("Undo apply…", change("unapply")),
      standing.former_heads > 0 && button(`Former heads (${standing.former_heads})`, () => formerHeads(selected())),
    ),
  );
}
