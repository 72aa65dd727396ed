const SPAN_SECONDS = 60;
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [340, 112, 44, 10, 96];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value * 0.9999);
}

class Plot {
  constructor(id, format) {
    this.format = format;
    this.points = [];
    this.latest = byId(id).querySelector("output");
    const label = `${byId(id).textContent.trim()}, over the last minute`;
    this.svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label });
    byId(id).append(this.svg);
  }

  // A value of null means that nothing was measured.
  add(now, value) {
    if (value !== null) this.points.push({ time: now, value });
    this.points = this.points.filter((point) => now - point.time <= SPAN_SECONDS);
    this.latest.textContent = this.points.length ? this.format(this.points.at(-1).value) : NOTHING;
    this.draw(now);
  }

  draw(now) {
    const most = roundUp(Math.max(0, ...this.points.map((point) => point.value)) || 1);
    const x = (time) => WIDTH - ((now - time) / SPAN_SECONDS) * (WIDTH - LEFT);
    const y = (value) => BOTTOM - (value / most) * (BOTTOM - TOP);
    const text = (x, y, anchor, words) => shape("text", { x, y, "text-anchor": anchor }, words);
    this.svg.replaceChildren(
      ...[0, most / 2, most].flatMap((value) => [
        shape("path", { class: "grid", d: `M${LEFT},${y(value)}H${WIDTH}` }),
        text(LEFT - 6, y(value) + 3, "end", value ? this.format(value) : "0"),
      ]),
      text(LEFT, HEIGHT - 2, "start", "1 min ago"),
      text(WIDTH, HEIGHT - 2, "end", "now"),
    );
    if (!this.points.length) return;
    const curve = "M" + this.points.map((point) => `${x(point.time)},${y(point.value)}`).join("L");
    const last = this.points.at(-1);
    this.svg.append(
      shape("path", { class: "area", d: `${curve}V${BOTTOM}H${x(this.points[0].time)}Z` }),
      shape("path", { class: "curve", d: curve }),
      shape("circle", { cx: x(last.time), cy: y(last.value), r: 3 }),
    );
  }
}
