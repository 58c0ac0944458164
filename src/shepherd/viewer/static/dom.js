// Making elements. Whatever comes from the trace enters the page through `h`, and so only as text.

const $ = (id) => document.getElementById(id);
const SHAPES = new Set(["circle", "g", "path", "rect", "text", "title"]);
const CONTROL = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;

/** Characters that would hide or reorder the text around them are spelt out. */
function plain(text) {
  const spelt = (char) => "\\" + (char < "\u0100" ? "x" : "u") + char.charCodeAt(0).toString(16).padStart(2, "0");
  return String(text).replaceAll("\r\n", "\n").replace(CONTROL, spelt);
}

function nodes(children) {
  const kept = children.flat(Infinity).filter((child) => child || child === 0);
  return kept.map((child) => (child instanceof Node ? child : plain(child)));
}

/** h("button.primary", {onclick}, "Text", ...) */
function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".").filter(Boolean);
  const element = SHAPES.has(tag) ? document.createElementNS($("drawing").namespaceURI, tag) : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : plain(value));
  }
  element.append(...nodes(children));
  return element;
}

const fill = (element, ...children) => element.replaceChildren(...nodes(children));
const count = (number) => number.toLocaleString("en");
const figure = (value) => (typeof value === "number" ? String(+value.toFixed(2)) : JSON.stringify(value));
const signed = (value) => (value > 0 ? "+" : "") + figure(value);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${+(bytes / 1000 ** power).toFixed(1)} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}

function spending(usage) {
  if (!usage?.calls) return "";
  const calls = `${count(usage.calls)} call${usage.calls === 1 ? "" : "s"}`;
  if (!usage.input_tokens) return calls;
  const cached = Math.floor((100 * usage.cached_tokens) / usage.input_tokens);
  const cost = usage.cost == null ? "" : `, $${usage.cost.toFixed(4)}`;
  return `${calls}, ${count(usage.input_tokens)} in (${cached}% cached), ${count(usage.output_tokens)} out${cost}`;
}

/** However often the result is called, `draw` runs once a frame. */
function eachFrame(draw) {
  let asked = false;
  return () => {
    if (asked) return;
    asked = true;
    requestAnimationFrame(() => {
      asked = false;
      draw();
    });
  };
}

function notify(text, wrong = false) {
  $("notice").className = wrong ? "wrong" : "";
  $("notice").title = plain(text);
  fill($("notice"), text && h("span", null, text));
}

const complain = (error) => notify(error.message, true);

/** Mark the text wherever it is shown in the element, and bring it into view: on a later page, if one was sent. */
function highlight(element, text) {
  const pattern = new RegExp(text.replace(/[^\w\s]/g, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`), "i");
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const marks = [];
  while (marks.length < 100 && walker.nextNode()) {
    const match = pattern.exec(walker.currentNode.data);
    if (!match) continue;
    const found = walker.currentNode.splitText(match.index);
    found.splitText(match[0].length);
    const mark = h("mark");
    found.replaceWith(mark);
    mark.append(found);
    mark.closest("details")?.setAttribute("open", "");
    marks.push(mark);
    walker.currentNode = found;
  }
  (element.querySelector(".later mark") ?? marks[0])?.scrollIntoView({ block: "center" });
}

/** Show what `make` gives once it is there, unless the element has been given something else to show meanwhile.
 * The result says whether it was shown. */
async function show(element, make) {
  const turn = (element.turn = Symbol());
  element.setAttribute("aria-busy", "true");
  const content = await make().catch((error) => h("p.wrong", null, error.message));
  if (element.turn !== turn) return false;
  fill(element, content);
  element.removeAttribute("aria-busy");
  return true;
}
