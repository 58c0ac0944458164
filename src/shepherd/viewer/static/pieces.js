// The parts that several panes share: texts, messages and diffs.

const empty = (text) => h("p.dim", null, text);

/** A long text, one page at a time. `load(offset)` gives a page, and where the next begins. */
function paged(first, start, next, total, load) {
  const body = h(start ? "pre.later" : "pre", null, first);
  if (!start && next >= total) return body;
  const place = h("span.dim", null, `${count(start)} to ${count(next)} of ${count(total)}`);
  const turn = (to) => async () => {
    try {
      const offset = to();
      const page = await load(offset);
      next = page.next ?? offset + [...(page.text ?? "")].length;
      fill(body, page.text ?? "This part is not text.");
      fill(place, `${count(offset)} to ${count(next)} of ${count(total)}`);
    } catch (error) {
      complain(error);
    }
  };
  const buttons = { Start: () => 0, Next: () => (next < total ? next : 0), End: () => Math.max(total - 20000, 0) };
  return [h("div.bar", null, Object.entries(buttons).map(([name, to]) => h("button", { onclick: turn(to) }, name)), place), body];
}

function callView(call) {
  let entries;
  try {
    entries = Object.entries(JSON.parse(call.arguments));
  } catch {
    entries = [["arguments", call.arguments]];
  }
  const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return h("div.call", null, h("b", null, call.name), h("dl", null, entries.map(([name, value]) => [h("dt", null, name), h("dd", null, shown(value))])));
}

function imageView({ ref, size }) {
  const holder = h("div");
  show(holder, async () => h("img.picture", { src: (await get("image", { ref, size })).url, alt: "An image" }));
  return holder;
}

function messageView(message) {
  const role = { system: "system", user: "user", assistant: "assistant", tool: "tool" }[message.role];
  const body = [message.content && h(`pre${message.wrong ? ".wrong" : ""}`, null, message.content), message.images.map(imageView), message.calls.map(callView)];
  return h(`details.message.${role}`, { open: role !== "system" }, h("summary", null, message.role), body);
}

/** Neighbouring lines of one kind share an element, which keeps a long patch light. */
function patchView(patch) {
  const start = patch.indexOf("\n@@ ");
  const groups = [];
  for (const line of (start < 0 ? patch.slice(patch.indexOf("\n") + 1) : patch.slice(start + 1)).trimEnd().split("\n")) {
    const kind = start < 0 ? "dim" : ({ "+": "added", "-": "removed", "@": "hunk" }[line[0]] ?? "");
    if (groups.at(-1)?.kind === kind) groups.at(-1).lines.push(line);
    else groups.push({ kind, lines: [line] });
  }
  return h("pre.patch", null, groups.map(({ kind, lines }) => h(`span.${kind}`, null, lines.join("\n"))));
}

function diffView(diff, nothing = "No file of the project changed.") {
  const fileView = ({ path, status, patch }) =>
    h("details.file", { open: patch != null },
      h("summary", null, h("span.path", null, path), h(status === "modified" ? "span.dim" : "span.fate", null, status)),
      patch == null ? empty("There are too many changes to show. `shepherd diff` has them all.") : patch && patchView(patch),
    );
  return [diff.files.length ? diff.files.map(fileView) : empty(nothing), diff.more > 0 && empty(`And ${count(diff.more)} more files.`)];
}
