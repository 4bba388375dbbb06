// The panel at the side, and sorting the tables.

const controls = Object.fromEntries(["curves", "axis", "smoothing", "filter"].map((id) => [id, document.getElementById(id)]));
const entries = all("#legend li");
const methodEntries = all("#methods li").map((entry, n) => [entry, facts.methods[n]]);
function showChoices() {
  for (const [name, control] of Object.entries(controls)) if (control.value !== String(state[name])) control.value = state[name];
  controls.smoothing.nextElementSibling.value = state.smoothing;
  hiddenRuns = new Set([...keys.keys()].filter((run) => state.hidden.includes(keys.get(run))));
  for (const entry of entries) {
    entry.querySelector("input").checked = !hiddenRuns.has(entry.dataset.name);
    entry.hidden = !passesFilter(entry.dataset.name);
    if (entry.hidden) hiddenRuns.add(entry.dataset.name);
  }
  for (const part of all("[data-run]")) part.hidden = hiddenRuns.has(part.dataset.run);
  for (const [entry, method] of methodEntries) {
    const [count, total] = [shownMembers(method).length, method.members.length];
    Object.assign(entry.querySelector("input"), { checked: count > 0, indeterminate: count > 0 && count < total });
    entry.querySelector("small").textContent = count === total ? `n = ${total}` : `${count} of ${total}`;
    entry.hidden = !method.runs.some(passesFilter);
  }
  document.body.classList.toggle("means", state.curves === "means" && facts.methods.length > 0);
}
listeners.push(showChoices);

controls.curves.addEventListener("change", () => change({ curves: controls.curves.value }));
controls.axis.addEventListener("change", () => change({ axis: controls.axis.value }));
controls.smoothing.addEventListener("input", () => change({ smoothing: controls.smoothing.valueAsNumber }));
controls.filter.addEventListener("input", () => change({ filter: controls.filter.value }));
document.getElementById("all").addEventListener("click", () => change({ hidden: [], filter: "" }));
document.getElementById("none").addEventListener("click", () => change({ hidden: [...keys.values()] }));

function listenTo(entry, subject, runs) {
  entry.addEventListener("change", ({ target }) => {
    singledOut = null;
    change({ hidden: runs.reduce((hidden, run) => toggled(hidden, keys.get(run), !target.checked), state.hidden) });
  });
  for (const kind of ["mouseenter", "mouseleave"]) {
    entry.addEventListener(kind, () => {
      singledOut = kind === "mouseenter" && runs.some((run) => !hiddenRuns.has(run)) ? subject : null;
      drawSoon();
    });
  }
}
for (const entry of entries) listenTo(entry, entry.dataset.name, [entry.dataset.name]);
for (const [entry, method] of methodEntries) listenTo(entry, method, method.runs);

for (const heading of all("h2")) {
  const link = Object.assign(document.createElement("button"), { textContent: heading.textContent });
  link.addEventListener("click", () => heading.scrollIntoView());
  document.querySelector("nav").append(link);
}

function compare(a, b) {
  const [x, y] = [a, b].map((cell) => Number(cell.split(" →")[0])); // a value that was changed sorts by its first;
  return Number.isNaN(x - y) ? a.localeCompare(b, undefined, { numeric: true }) : x - y;
}

for (const table of all(".sortable")) {
  const [headings, bestFirst] = [all("th", table), [...table.tBodies[0].rows]];
  let shown;
  listeners.push(() => {
    if (shown === state.sort[table.id]) return;
    const [name, sign] = (shown = state.sort[table.id]) ?? [];
    const place = headings.findIndex((heading) => heading.textContent === name);
    headings.forEach((heading, n) => (heading.ariaSort = n !== place ? null : sign > 0 ? "ascending" : "descending"));
    for (const note of all(`[data-order-of=${table.id}]`)) note.hidden = place >= 0;
    const value = (row) => row.cells[place]?.dataset.value ?? "";
    const emptyLast = (a, b) => !value(a) - !value(b);
    table.tBodies[0].append(...[...bestFirst].sort((a, b) => emptyLast(a, b) || sign * compare(value(a), value(b))));
  });
  for (const heading of headings) {
    const next = () => [heading.textContent, heading.ariaSort === "ascending" ? -1 : 1];
    heading.addEventListener("click", () => change({ sort: { ...state.sort, [table.id]: next() } }));
  }
}

for (const kind of ["pageshow", "hashchange"]) addEventListener(kind, readState);
readState();
