// Sorting, filtering, and selecting one call in the charts, the graph and the table at once.

function makeSortable(panel) {
  const body = panel.querySelector("tbody");
  const rows = [...body.rows];
  const headers = [...panel.querySelectorAll("th")];
  const names = new Intl.Collator("en", { numeric: true });
  headers.forEach((header, column) => header.addEventListener("click", () => {
    const isNumber = header.classList.contains("number");
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : isNumber && column > 0;
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const keyed = rows.map((row) => {
      const cell = row.cells[column];
      return { row, key: isNumber ? Number(cell.dataset.key) : cell.textContent, cell };
    });
    const order = isNumber ? (a, b) => (a > b) - (a < b) : names.compare;
    // Empty cells go last in either direction.
    keyed.sort((a, b) => !a.cell.textContent - !b.cell.textContent
      || order(a.key, b.key) * (descending ? -1 : 1));
    body.replaceChildren(...keyed.map((item) => item.row));
    panel.querySelector(".scroll").scrollTop = 0;
  }));
  const texts = rows.map((row) => [...row.cells].map((c) => c.textContent).join(" ").toLowerCase());
  panel.querySelector("input").addEventListener("input", (event) => {
    const words = event.target.value.toLowerCase().split(/\s+/);
    rows.forEach((row, at) => { row.hidden = !words.every((word) => texts[at].includes(word)); });
  });
}

function link(section) {
  const rows = [...section.querySelectorAll(".operators tbody tr")];
  const nodes = [...section.querySelectorAll(".graph li")];

  function select(at, clicked) {
    section.querySelectorAll(".chosen").forEach((item) => item.classList.remove("chosen"));
    section.querySelectorAll(".cursor").forEach((line) => line.setAttribute("d", `M${at}.5 0V100`));
    for (const item of [rows[at], nodes[at]]) {
      item.classList.add("chosen");
      const frame = item.closest(".scroll");
      const offset = item.getBoundingClientRect().top - frame.getBoundingClientRect().top;
      if (item !== clicked) frame.scrollTop += offset - frame.clientHeight / 2;
    }
  }

  for (const list of [rows, nodes]) {
    list.forEach((item, at) => item.addEventListener("click", () => select(at, item)));
  }
  for (const figure of section.querySelectorAll("figure")) {
    const plot = figure.querySelector("svg");
    const under = (event) => {
      const box = plot.getBoundingClientRect();
      const at = Math.floor((event.clientX - box.left) / box.width * nodes.length);
      return Math.min(Math.max(at, 0), nodes.length - 1);
    };
    plot.addEventListener("click", (event) => select(under(event)));
    plot.addEventListener("mousemove", (event) => {
      const at = under(event);
      figure.querySelector("figcaption").textContent = `${at}: ${nodes[at].textContent}`;
    });
  }
  if (section.dataset.first) select(Number(section.dataset.first));
}

document.querySelectorAll(".panel:has(table)").forEach(makeSortable);
document.querySelectorAll("section").forEach(link);
