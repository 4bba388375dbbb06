// The panel at the side, the tables, and following `--watch`.

const controls = Object.fromEntries(["axis", "smoothing", "filter"].map((id) => [id, document.getElementById(id)]));
const entries = all("#legend li");
const columns = all("#runs th").map((heading) => heading.textContent);
const cellsOf = new Map(all("#runs tbody tr").map((row) => [row.dataset.run, [...row.cells].map((cell) => cell.dataset.value)]));

// Each word must be part of the run's name or status, or be like key=value for one of its columns.
function passesFilter(run) {
  const cells = cellsOf.get(run);
  return state.filter.toLowerCase().split(/\s+/).every((word) => {
    const [, key, value] = word.match(/^(.+?)=(.*)$/) ?? [];
    const place = columns.findIndex((name) => name.toLowerCase() === key);
    if (place < 0) return `${cells[0]} ${cells[1]}`.toLowerCase().includes(word);
    return cells[place].toLowerCase() === value || (value !== "" && cells[place] !== "" && Number(cells[place]) === Number(value));
  });
}

function showChoices() {
  for (const [name, control] of Object.entries(controls)) if (control.value !== String(state[name])) control.value = state[name];
  controls.smoothing.nextElementSibling.value = state.smoothing;
  hiddenRuns = new Set(state.hidden);
  for (const entry of entries) {
    entry.querySelector("input").checked = !hiddenRuns.has(entry.dataset.name);
    entry.hidden = !passesFilter(entry.dataset.name);
    if (entry.hidden) hiddenRuns.add(entry.dataset.name);
  }
  for (const part of all("[data-run]")) part.hidden = hiddenRuns.has(part.dataset.run);
}
listeners.push(showChoices);

controls.axis.addEventListener("change", () => change({ axis: controls.axis.value }));
controls.smoothing.addEventListener("input", () => change({ smoothing: controls.smoothing.valueAsNumber }));
controls.filter.addEventListener("input", () => change({ filter: controls.filter.value }));
document.getElementById("all").addEventListener("click", () => change({ hidden: [], filter: "" }));
document.getElementById("none").addEventListener("click", () => change({ hidden: entries.map((entry) => entry.dataset.name) }));
for (const entry of entries) {
  const name = entry.dataset.name;
  entry.addEventListener("change", ({ target }) => {
    singledOut = null;
    change({ hidden: toggled(state.hidden, name, !target.checked) });
  });
  for (const kind of ["mouseenter", "mouseleave"]) {
    entry.addEventListener(kind, () => {
      singledOut = kind === "mouseenter" && !hiddenRuns.has(name) ? name : null;
      drawSoon();
    });
  }
}

for (const heading of all("h2")) {
  const link = Object.assign(document.createElement("button"), { textContent: heading.textContent });
  link.addEventListener("click", () => heading.scrollIntoView());
  document.querySelector("nav").append(link);
}

function compare(a, b) {
  const [x, y] = [a, b].map((cell) => Number(cell.split(" ±")[0]));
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
    const value = (row) => row.cells[place]?.dataset.value ?? "";
    const emptyLast = (a, b) => !value(a) - !value(b);
    table.tBodies[0].append(...[...bestFirst].sort((a, b) => emptyLast(a, b) || sign * compare(value(a), value(b))));
  });
  for (const heading of headings) {
    const next = () => [heading.textContent, heading.ariaSort === "ascending" ? -1 : 1];
    heading.addEventListener("click", () => change({ sort: { ...state.sort, [table.id]: next() } }));
  }
}

// The page loads itself again when there is a newer edition, but not under the reader's hands.
let [lastTouched, isOutdated, hasHeard] = [0, false, false];

function newestEdition(edition) {
  [hasHeard, isOutdated] = [true, edition !== facts.watch.edition];
}

function askForNews() {
  const script = Object.assign(document.createElement("script"), { src: `${facts.watch.beacon}?${Date.now()}` });
  script.onload = script.onerror = ({ type }) => {
    isOutdated ||= type === "error" && hasHeard; // the command has ended, and has left its last page
    script.remove();
    const isBusy = Date.now() - lastTouched < 2000 || dialog.open || document.querySelector("details[open]") || String(getSelection());
    if (isOutdated && !isBusy) location.reload();
    else setTimeout(askForNews, 1000 * Math.min(facts.watch.seconds, 2));
  };
  document.head.append(script);
}

if (facts.watch) {
  for (const kind of ["pointermove", "pointerdown", "keydown", "wheel"]) addEventListener(kind, () => (lastTouched = Date.now()), true);
  askForNews();
}
for (const kind of ["pageshow", "hashchange"]) addEventListener(kind, readState);
readState();
