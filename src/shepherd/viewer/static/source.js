// Where the data comes from: the server, or in an exported page the page itself.

const STRETCH = 128;
const embedded = JSON.parse($("data").textContent);
const connection = { wasLost: false };
const token = new URLSearchParams(location.search).get("token");

async function request(path, options) {
  const sent = fetch(`/api/${path}`, { ...options, headers: { Authorization: `Bearer ${token}` } });
  const response = await sent.catch(() => {
    connection.wasLost = true;
    throw new Error("The server cannot be reached. If it has stopped, run `shepherd ui` again, and open its link.");
  });
  const value = await response.json();
  if (!response.ok) throw new Error(value.error);
  return value;
}

const post = (name, values) => request(name, { method: "POST", body: JSON.stringify(values) });

async function get(name, values = {}) {
  if (!embedded) return request(`${name}?${new URLSearchParams(values)}`);
  const found = embedded.answers[[name, ...Object.values(values)].join(" ")] ?? computed[name]?.(values);
  if (found == null) throw new Error("That is not in this export. `shepherd ui` shows it.");
  return typeof found === "number" ? embedded.shared[found] : found;
}

function embeddedLog(seq, link = "parent") {
  const log = [];
  for (let commit = embedded.commits[seq]; commit; commit = embedded.commits[commit[link]]) log.push(commit);
  return log.reverse();
}

/** The answers that an export would be too large to hold one by one. */
const computed = {
  commit: ({ seq }) => embedded.commits[seq],
  steps: ({ head, stretch }) => embeddedLog(head).slice(stretch * STRETCH, (stretch + 1) * STRETCH),
  conversation: ({ seq }) => ({
    messages: embeddedLog(embedded.commits[seq].talk, "before").flatMap((commit) => commit.messages),
  }),
  changes({ seq, since }) {
    const diff = embedded.answers[`changes ${embedded.commits[seq].project} ${embeddedLog(seq)[since].project}`];
    return { ...diff, files: diff.files.map((place) => embedded.shared[place]) };
  },
  total({ seq }) {
    const total = {};
    for (const [name, value] of embeddedLog(seq).flatMap((commit) => Object.entries(commit.usage ?? {}))) {
      if (value != null) total[name] = (total[name] ?? 0) + value;
    }
    return total;
  },
  locate({ ref }) {
    const fits = (commit) => ref === `#${commit.seq}` || commit.id.startsWith(ref);
    for (const lane of embedded.answers.overview.lanes) {
      const commit = embeddedLog(lane.head).find(fits);
      if (commit) return { branch: lane.name, seq: commit.seq, step: commit.step };
    }
  },
  search({ text }) {
    const said = (commit) => [commit.id, commit.text, ...commit.texts.map((each) => each.text), ...commit.messages.map((each) => each.content)];
    const placed = (commit) => ({ ...commit, ...computed.locate({ ref: `#${commit.seq}` }) });
    const fits = (commit) => said(commit).some((each) => each.toLowerCase().includes(text.toLowerCase()));
    return { rows: Object.values(embedded.commits).reverse().filter(fits).slice(0, 50).map(placed) };
  },
};
