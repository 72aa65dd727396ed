const SESSIONS_POLL_MS = 3000;
const MOST_LISTED = 200;
const VERSION_COLOURS = 6;
const ROOT_REASONS = {
  first: "the session's first request",
  retry: "the same request as an earlier root",
  new_conversation: "a new conversation, such as a sub-agent's",
  history_changed: "earlier messages changed, as in a compaction",
  reply_changed: "the agent changed a reply",
  tools_changed: "the tools changed",
  settings_changed: "the template's settings changed",
  model_changed: "the model changed",
  rewritten: "the template rewrote earlier text",
  no_bridge: "the end of the turn before could not be proved",
};

let openSessions = [];
let viewed = null;

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const asPlace = ({ trajectory, turn }) => `turn ${turn} of trajectory ${trajectory}`;

function choice(isChosen, onclick, ...children) {
  return element("button", { type: "button", ariaPressed: String(isChosen), onclick }, ...children);
}

// What has not changed is left alone, so that it keeps the focus.
function update(parent, children) {
  const same = (child, index) => child.isEqualNode(parent.children[index] ?? null);
  if (children.length !== parent.children.length || !children.every(same)) parent.replaceChildren(...children);
}

function listSessions() {
  const wanted = byId("session-filter").value.trim();
  const matching = openSessions.filter(({ session_id }) => session_id.includes(wanted));
  const listed = matching.slice(-MOST_LISTED).reverse();
  const some = listed.length < openSessions.length ? `, ${listed.length} listed` : "";
  byId("sessions").hidden = !openSessions.length && !viewed;
  byId("session-count").textContent = `${openSessions.length.toLocaleString("en")} open${some}`;
  update(byId("session-list"), listed.map(({ session_id: id, created_at }) => {
    const opened = element("small", {}, new Date(created_at * 1000).toLocaleString());
    return choice(id === viewed?.id, () => choose(id), element("code", {}, id), opened);
  }));
}

function origin({ branches_from, reason, detail, follows }) {
  if (branches_from) return `Branches after ${asPlace(branches_from)}`;
  const after = follows ? ` after ${asPlace(follows)}` : "";
  return `Root${after} (${reason}): ${ROOT_REASONS[reason] ?? ""}${detail ? `; ${detail}` : ""}`;
}

function trajectoryChoice(id, trajectory, index, shown) {
  const { turns, tokens, trained, superseded, last_turn } = trajectory;
  const sizes = `${counted(turns, "turn")} · ${counted(tokens, "token")} · ${trained.toLocaleString("en")} with mask 1`;
  const badge = superseded ? [element("span", { className: "badge warn" }, "superseded")] : [];
  const title = element("span", {}, element("strong", {}, `Trajectory ${index + 1}`), ` · ${sizes} `, ...badge);
  const button = choice(index === shown, () => choose(id, last_turn), title, element("small", {}, origin(trajectory)));
  button.classList.toggle("branch", Boolean(trajectory.branches_from));
  return button;
}

function showText(runs, versions) {
  const colour = (version) => `weights-${Math.max(0, versions.indexOf(version)) % VERSION_COLOURS}`;
  const weights = (version) => (version === null ? "unknown weights" : `weights ${version}`);
  const legend = new Map([["mask 0", "given"]]);
  const spans = runs.map(({ start, end, mask, turn, version, finish_reason, text }) => {
    const span = element("span", { className: "given", title: `tokens ${start} to ${end}, mask ${mask}` }, text);
    if (!turn) return span;
    span.className = mask ? `trained ${colour(version)}` : "shared";
    legend.set(mask ? `mask 1, ${weights(version)}` : "mask 0 here, 1 in another trajectory", span.className);
    // The style sheet draws these, so a model's text cannot pass for one, and a copy has none.
    span.dataset.label = `turn ${turn} · ${weights(version)}`;
    if (finish_reason) span.dataset.finish = finish_reason;
    return span;
  });
  byId("legend").replaceChildren(...[...legend].map(([text, className]) => element("span", { className }, text)));
  byId("trajectory").replaceChildren(...spans);
  byId("legend").hidden = byId("trajectory").hidden = !runs.length;
}

function showSession(id, { metadata = "{}", trajectories = [], shown, runs = [], problem }) {
  byId("session").hidden = false;
  byId("session-id").textContent = id;
  byId("session-metadata").textContent = metadata === "{}" ? "" : metadata;
  byId("session-note").textContent = problem ?? (trajectories.length ? "" : "It has no turn yet.");
  byId("trajectories").replaceChildren(...trajectories.map((one, index) => trajectoryChoice(id, one, index, shown)));
  showText(runs, [...new Set(trajectories.flatMap((one) => one.versions))]);
}

async function choose(id, turn = "") {
  const mine = (viewed = { id, turn });
  listSessions();
  let view;
  try {
    const response = await adminKey.fetch(`status/sessions/${encodeURIComponent(id)}?turn=${turn}`);
    view = await response.json();
    if (!response.ok) view = { problem: view.error.message };
  } catch {
    view = { problem: "The router does not answer." };
  }
  if (mine !== viewed) return;
  mine.turn = view.trajectories?.[view.shown]?.last_turn ?? turn;
  showSession(id, view);
}

let nextSessionsPoll = 0;

// Called with each poll that the admin key opened.
async function pollSessions() {
  if (performance.now() < nextSessionsPoll) return;
  nextSessionsPoll = Infinity;
  try {
    const response = await adminKey.fetch("sessions", { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.ok) openSessions = (await response.json()).sessions;
    byId("session-list").classList.toggle("stale", !response.ok);
    listSessions();
  } catch {
    byId("session-list").classList.add("stale");
  }
  nextSessionsPoll = performance.now() + SESSIONS_POLL_MS;
}

byId("session-filter").addEventListener("input", listSessions);
byId("session-refresh").addEventListener("click", () => choose(viewed.id, viewed.turn));
