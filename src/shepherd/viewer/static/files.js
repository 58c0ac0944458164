// The Files tab: the project's tree at a step, and one file of it, which stays open from step to step.

const openDirectories = new Set();

/** Directories load as they are opened. */
async function directoryView(ref, above) {
  const { entries, more } = await get("directory", { ref });
  const entryView = async (entry) => {
    const path = above + entry.name;
    if (entry.kind !== "dir") {
      const onclick = () => chooseFile(path);
      return h("button.entry", { onclick, "aria-current": path === state.path }, h("span", null, entry.name), h("span.dim", null, size(entry.size)));
    }
    const open = openDirectories.has(path) || Boolean(state.path?.startsWith(`${path}/`));
    const load = () => directoryView(entry.ref, `${path}/`);
    const inside = h("div.inside", null, open && (await load().catch((error) => empty(error.message))));
    const ontoggle = (event) => {
      openDirectories[event.target.open ? "add" : "delete"](path);
      if (!inside.hasChildNodes()) show(inside, load);
    };
    return h("details", { ontoggle, open }, h("summary", null, `${entry.name}/`), inside);
  };
  return [await Promise.all(entries.map(entryView)), more > 0 && empty(`And ${count(more)} more.`), !entries.length && empty("Empty.")];
}

function chooseFile(path) {
  Object.assign(state, { path, tab: "Files" });
  writeAddress(true);
  drawDetail();
}

/** Each run of lines has the row that wrote it beside it. */
function blameView(runs) {
  const runView = ({ seq, step, label, text, lines, is_merged }) => [
    h("button.origin", { title: `Step ${step}: ${text}`, onclick: () => showRowOf(seq) }, h("b", null, label), is_merged ? " merged" : ` @${step}`),
    h("pre", null, `${lines.join("\n")}\n`),
  ];
  return h("div.blame", null, runs.map(runView));
}

function showRowOf(seq) {
  state.tab = "Step";
  go(`#${seq}`, { whole: true });
}

async function contentView(entry, commit, lane) {
  if (!entry || entry.kind === "dir") return empty("There is no such file at this step.");
  if (entry.kind !== "file") return empty(entry.kind === "link" ? `A link to ${entry.ref}` : "A FIFO.");
  const load = (offset) => get("file", { ref: entry.ref, size: entry.size, offset });
  const page = await load(0);
  if (page.image) return imageView(entry);
  if (page.binary) return empty(`A binary file of ${size(entry.size)}.`);
  const runs = await get("blame", { head: lane.head, step: commit.step, path: state.path });
  return runs?.length ? blameView(runs) : paged(page.text, 0, page.next, entry.size, load);
}

async function fileView(commit, lane) {
  const [entry, versions] = await Promise.all([get("entry", { seq: commit.seq, path: state.path }), get("versions", { head: lane.head, path: state.path })]);
  const passed = versions.filter((step) => step <= commit.step).length;
  const jump = (text, step) => h("button", { disabled: step == null, onclick: () => select(lane.name, step) }, text);
  return [
    h("div.bar.wraps", null, jump("← Earlier version", versions[passed - 2]), jump("Later version →", versions[passed]), h("span.dim", null, `${passed} of ${versions.length}`)),
    await contentView(entry, commit, lane),
  ];
}

async function filesPane(commit, lane) {
  const scrolled = document.querySelector(".tree")?.scrollTop ?? 0;
  const file = state.path ? fileView(commit, lane).catch((error) => empty(error.message)) : empty("Choose a file.");
  const tree = h("div.tree", null, await directoryView(commit.project, ""));
  const browser = h("div.browser", null, tree, h("div.content", null, state.path && h("h3.path", null, state.path), await file));
  browser.onshown = () => (tree.scrollTop = scrolled);
  return browser;
}
