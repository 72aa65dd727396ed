const servingKey = new Key("serving-key", listModels);

async function listModels() {
  const response = await servingKey.fetch("v1/models").catch(() => null);
  if (!response?.ok) return;
  const chosen = byId("model").value;
  const { data } = await response.json();
  byId("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      yield JSON.parse(line.slice(5));
    }
  }
  throw new Error("The stream ended unfinished.");
}

function post(signal) {
  const [prompt, isChat] = [byId("prompt").value, byId("form").value === "chat"];
  const body = JSON.stringify({
    ...(isChat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    model: byId("model").value || undefined,
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal };
  return servingKey.fetch(isChat ? "v1/chat/completions" : "v1/completions", options);
}

async function ask(signal, receipt) {
  const began = performance.now();
  const response = await post(signal);
  receipt.id = response.headers.get("X-Request-Id")?.replace(/^/, "request ");
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(`${response.status}: ${body?.error?.message ?? body?.message ?? "no reply"}`);
  }
  byId("reply").hidden = false;
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    if (event.usage) receipt.tokens = `${event.usage.completion_tokens} tokens`;
    for (const choice of event.choices ?? []) {
      receipt.first ??= `first token after ${asTime((performance.now() - began) / 1000)}`;
      byId("reasoning").append(choice.delta?.reasoning_content ?? "");
      byId("text").append(choice.delta?.content ?? choice.text ?? "");
      if (choice.finish_reason) receipt.end = `finish reason ${choice.finish_reason}`;
    }
  }
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (byId("send").hidden) return;
  const [stopper, receipt] = [new AbortController(), {}];
  for (const id of ["reasoning", "text", "failure", "receipt"]) byId(id).replaceChildren();
  byId("stop").onclick = () => stopper.abort();
  [byId("reply").hidden, byId("send").hidden, byId("stop").hidden] = [true, true, false];
  try {
    await ask(stopper.signal, receipt);
  } catch (error) {
    if (stopper.signal.aborted) receipt.end = "stopped";
    else byId("failure").append(error instanceof TypeError ? "The router does not answer." : error.message);
  }
  [byId("send").hidden, byId("stop").hidden] = [false, true];
  const { tokens, first, end, id } = receipt;
  byId("receipt").append([tokens, first, end, id].filter(Boolean).join(" · "));
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});

listModels();
