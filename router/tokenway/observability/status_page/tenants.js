const RATE_SECONDS = 60;
let tenantHistory = [];

function ofLimit(value, limit) {
  if (value === null) return NOTHING;
  return limit ? meter(`${asCount(value)} of ${asCount(limit)}`, value / limit) : asCount(value);
}

function tenantCells(tenant, time) {
  const first = tenantHistory.find((past) => past.byName.has(tenant.name));
  const before = first.byName.get(tenant.name);
  // Until the page has seen a whole minute, it gives the tokens that it has seen.
  const minutes = Math.max(1, (time - first.time) / RATE_SECONDS);
  const tokens = first.time < time ? Math.round((tenant.tokens - before.tokens) / minutes) : null;
  const firstTokens = tenant.first_token.count - before.first_token.count;
  return [
    tenant.name,
    tenant.priority,
    ofLimit(tenant.running + tenant.waiting, tenant.max_concurrent_requests),
    asCount(tenant.waiting),
    ofLimit(tokens, tenant.tokens_per_minute),
    firstTokens > 0 ? asTime((tenant.first_token.sum - before.first_token.sum) / firstTokens) : NOTHING,
    asCount(tenant.requests),
    element("span", { className: tenant.refusals ? "warn" : "" }, asCount(tenant.refusals)),
    asCount(tenant.tokens),
  ];
}

function showTenants({ tenants, time }) {
  const byName = new Map(tenants.map((tenant) => [tenant.name, tenant]));
  // The totals fall when the router restarts.
  const latest = tenantHistory.at(-1)?.byName;
  if (tenants.some(({ name, tokens }) => tokens < latest?.get(name)?.tokens)) tenantHistory = [];
  tenantHistory.push({ time, byName });
  while (tenantHistory[1]?.time <= time - RATE_SECONDS) tenantHistory.shift();
  byId("tenants").hidden = !tenants.length;
  fillTable("tenants", tenants.map((tenant) => tenantCells(tenant, time)));
}
