const byId = (id) => document.getElementById(id);

// A string child becomes a text node, so nothing from a worker is read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function meter(text, share) {
  const bar = element("progress", { value: share, ariaHidden: "true" });
  return element("div", { className: "meter" }, element("span", {}, text), bar);
}

// A cell that has not changed is left alone, so that its text can be selected.
function fillTable(id, rows) {
  const table = byId(id).querySelector("tbody");
  while (table.rows.length > rows.length) table.deleteRow(-1);
  rows.forEach((contents, index) => {
    const row = table.rows[index] ?? table.insertRow();
    contents.forEach((content, column) => {
      const cell = element("td", {}, content);
      const shown = row.cells[column] ?? row.insertCell();
      if (!shown.isEqualNode(cell)) shown.replaceWith(cell);
    });
  });
}

const NOTHING = "–";
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const asCount = (count) => digits.format(count);
const asTime = (seconds) => (seconds < 1 ? `${asCount(seconds * 1000)} ms` : `${asCount(seconds)} s`);
const asPercent = (share) => (share === null ? NOTHING : `${Math.round(share * 100)}%`);

// Asked for when a route answers 401. It lasts as long as the tab, and travels only in a header.
class Key {
  constructor(id, onChange) {
    this.form = byId(id);
    this.value = sessionStorage.getItem(id);
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      const value = this.form.querySelector("input").value.trim();
      this.form.reset();
      if (!/^[ -~]+$/.test(value)) return this.complain("A key is printable ASCII.");
      sessionStorage.setItem(id, (this.value = value));
      onChange();
    });
  }

  async fetch(path, options = {}) {
    const sent = this.value;
    const headers = { ...options.headers, ...(sent && { Authorization: `Bearer ${sent}` }) };
    const response = await fetch(path, { ...options, headers });
    if (sent === this.value) {
      this.form.hidden = response.status !== 401;
      if (sent) this.complain(this.form.hidden ? "" : "The router refused that key.");
    }
    return response;
  }

  complain(text) {
    this.form.querySelector(".error").textContent = text;
  }
}
