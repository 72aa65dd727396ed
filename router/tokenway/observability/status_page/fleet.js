const POLL_MS = 1000;
const PATIENCE_MS = 5000;

const adminKey = new Key("admin-key", poll);
const plots = {
  tokens: new Plot("tokens", asCount),
  first_token: new Plot("first-token", asTime),
  between_tokens: new Plot("between-tokens", asTime),
};
let earlier = null;
let nextPoll = null;

function showState(text, tone) {
  Object.assign(byId("state"), { textContent: text, className: `badge ${tone}` });
}

function workerCells(worker, mostLoad) {
  const health = worker.is_healthy ? ["healthy", "good"] : ["unhealthy", "bad"];
  const [word, tone] = worker.is_draining ? ["draining", "warn"] : health;
  const badge = element("span", { className: `badge ${tone}` }, word);
  return [
    worker.url,
    worker.model_id ?? NOTHING,
    worker.worker_type,
    element("div", {}, badge, element("small", {}, worker.problem ?? "")),
    meter(String(worker.load), worker.load / mostLoad),
    meter(asPercent(worker.hit_rate), worker.hit_rate ?? 0),
  ];
}

function showWorkers(workers) {
  const healthy = workers.filter((worker) => worker.is_healthy).length;
  const mostLoad = Math.max(1, ...workers.map((worker) => worker.load));
  byId("healthy").textContent = workers.length ? `${healthy} of ${workers.length} healthy` : "";
  byId("no-workers").hidden = workers.length > 0;
  byId("workers").hidden = !workers.length;
  fillTable("workers", workers.map((worker) => workerCells(worker, mostLoad)));
}

function showPlots(figures) {
  // The totals fall when the router restarts.
  const before = earlier?.completion_tokens <= figures.completion_tokens ? earlier : null;
  const tokens = before && figures.completion_tokens - before.completion_tokens;
  plots.tokens.add(figures.time, before && tokens / (figures.time - before.time));
  for (const name of ["first_token", "between_tokens"]) {
    const count = before && figures[name].count - before[name].count;
    plots[name].add(figures.time, count > 0 ? (figures[name].sum - before[name].sum) / count : null);
  }
}

function show(figures) {
  if (!figures.workers.length) showState("No workers", "warn");
  else showState(...(figures.is_ready ? ["Ready", "good"] : ["Not ready", "bad"]));
  byId("open").textContent = figures.open_requests;
  byId("waiting").textContent = figures.waiting_requests;
  byId("hit-rate").textContent = asPercent(figures.hit_rate);
  showWorkers(figures.workers);
  showTenants(figures);
  showPlots(figures);
  pollSessions();
  if (figures.has_one_key) servingKey.value = adminKey.value;
  const models = (figures) => [...new Set(figures?.workers.map((worker) => worker.model_id))].join();
  if (!earlier || models(earlier) !== models(figures)) listModels();
  earlier = figures;
}

async function poll() {
  let figures = null;
  let isLocked = false;
  let hasNoKey = false;
  try {
    const response = await adminKey.fetch("status", { signal: AbortSignal.timeout(PATIENCE_MS) });
    hasNoKey = response.status === 403;
    isLocked = hasNoKey || response.status === 401;
    if (response.ok) figures = { ...(await response.json()), time: performance.now() / 1000 };
  } catch {
    // Without figures, the page says below that the router is unreachable.
  }
  clearTimeout(nextPoll);
  nextPoll = setTimeout(poll, POLL_MS);
  const isUnreachable = !figures && !isLocked;
  byId("unreachable").hidden = !isUnreachable;
  for (const part of [byId("summary"), byId("fleet")]) {
    part.classList.toggle("stale", isUnreachable);
    if (!isUnreachable) part.hidden = isLocked;
  }
  if (figures) show(figures);
  else if (hasNoKey) showState("Closed without --admin-api-key", "warn");
  else showState(...(isLocked ? ["Locked", "warn"] : ["Unreachable", "bad"]));
}

poll();
