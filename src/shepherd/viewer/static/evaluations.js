// The Evaluations tab: two results side by side, task by task.

const isTrial = (lane) => lane.is_trial && !embedded;

async function evaluationsPane(commit, lane) {
  const { names, sides, difference } = await get("evaluations", { branch: lane.name, left: state.left ?? "", right: state.right ?? "" });
  const chooser = (side, place) => {
    const onchange = (event) => {
      [state.left, state.right] = sides.map((each, n) => (n === place ? event.target.value : each.name));
      writeAddress();
      drawDetail();
    };
    const options = names.map((name) => h("option", { selected: name === side.name }, name));
    return h("th", null, h("select", { "aria-label": place ? "Right" : "Left", onchange }, options));
  };
  const line = (title, cell, kind = "") => h(`tr.${kind}`, null, h("th", null, title), sides.map((side) => h("td", null, cell(side))));
  const trialView = ({ branch, reward }) =>
    h(`a.run.${reward == null ? "dim" : reward >= 1 ? "good" : "wrong"}`, { href: `#${branch}`, title: branch }, reward == null ? "no score" : figure(reward));
  const own = (side, name) => (Object.hasOwn(side.examples, name) ? side.examples[name] : null);
  const exampleLine = (name) => {
    const differs = new Set(sides.map((side) => own(side, name)?.mean)).size > 1;
    return line(name, (side) => h("span.runs", null, own(side, name)?.trials.map(trialView) ?? "not run"), differs ? "differs" : "");
  };
  const examples = [...new Set(sides.flatMap((side) => Object.keys(side.examples)))].sort();
  return [
    difference && h("p", null, `Right less left: ${difference}.`),
    h("table", null,
      h("tr", null, h("th"), sides.map(chooser)),
      line("Mean reward", (side) => (side.mean == null ? "none" : h("b", null, side.mean.toFixed(3)))),
      line("95% interval", (side) => side.interval?.map((end) => end.toFixed(2)).join(" to ") ?? "none"),
      line("Trials", (side) => (side.errors ? `${side.trials}, of which ${side.errors} without a score` : side.trials)),
      line("Seconds a trial", (side) => figure(side.seconds)),
      line("Spent", (side) => spending(side.usage) || "No model calls", "last"),
      examples.map(exampleLine),
    ),
  ];
}
