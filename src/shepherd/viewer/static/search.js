// Finding branches by name, and steps by anything that they hold.

function closeSearch() {
  $("results").hidden = true;
  $("search").blur();
}

let searching; // It is fulfilled once the steps that match are listed.

function result(ref, find, ...children) {
  const onclick = () => {
    closeSearch();
    if (find) state.tab = "Step";
    go(ref, { find });
  };
  return h("button.step", { onclick }, children);
}

/** The server searches for half a second at a time, newest first. */
async function matchesOf(text, before) {
  let found = { rows: [], next: before };
  do found = await get("search", { text, ...(found.next && { before: found.next }) });
  while (!found.rows.length && found.next && $("search").value.trim() === text);
  const rest = h("div");
  fill(rest, found.next && h("button", { onclick: () => show(rest, () => matchesOf(text, found.next)) }, "Search further back"));
  const rowView = (row) => result(`#${row.seq}`, text, h("span.place", null, `${row.branch ?? ""}@${row.step}`), h(`span.kind.${family(row)}`, null, row.kind), h("span.said", null, row.text));
  return found.rows.length ? [found.rows.map(rowView), rest] : empty(before ? "No more steps match." : "No step matches.");
}

function search() {
  const text = $("search").value.trim();
  $("results").hidden = !text;
  if (!text) return;
  const lanes = state.lanes.filter((lane) => lane.name.toLowerCase().includes(text.toLowerCase())).slice(0, 10);
  const steps = h("div", null, empty("Searching…"));
  fill($("results"), lanes.map((lane) => result(lane.name, null, h("span.place", null, lane.name), h("span.kind.task", null, "branch"), h("span.said", null, `${count(lane.steps)} steps`))), steps);
  searching = new Promise((typed) => setTimeout(typed, 150)).then(() => steps.isConnected && show(steps, () => matchesOf(text)));
}

async function openFirstResult() {
  await searching;
  $("results").querySelector("button.step")?.click();
}

function searchKey(event) {
  const choices = [$("search"), ...$("results").querySelectorAll("button")];
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (move) choices[choices.indexOf(event.target) + move]?.focus();
  else if (event.key === "Enter" && event.target === $("search")) openFirstResult();
  else if (event.key === "Escape") closeSearch();
  else return;
  event.preventDefault();
}
