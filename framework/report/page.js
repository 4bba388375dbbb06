"use strict";

const hiddenRuns = new Set();
const onScreen = new Set();

function draw(figure) {
  const { data, layout } = JSON.parse(figure.querySelector("script").textContent);
  const logarithmic = figure.querySelector("figcaption input")?.checked;
  Plotly.react(
    figure.querySelector(".chart"),
    data.filter((trace) => !hiddenRuns.has(trace.meta)),
    {
      margin: { l: 52, r: 12, t: 16, b: 40 },
      showlegend: false,
      hovermode: "closest",
      uirevision: `log ${logarithmic}`, // keeps the zoom while runs are shown and hidden
      ...layout,
      yaxis: { automargin: true, exponentformat: "e", ...layout.yaxis, ...(logarithmic && { type: "log" }) },
    },
    { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] },
  );
}

// A chart is drawn when it comes into view, so that a page with hundreds opens at once.
const watcher = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) {
      onScreen[isIntersecting ? "add" : "delete"](target);
      if (isIntersecting) draw(target);
    }
  },
  { rootMargin: "300px" },
);
for (const figure of document.querySelectorAll(".charts figure")) {
  watcher.observe(figure);
  figure.querySelector("figcaption input")?.addEventListener("change", () => draw(figure));
}

for (const box of document.querySelectorAll("#runs input")) {
  box.addEventListener("change", () => {
    hiddenRuns[box.checked ? "delete" : "add"](Number(box.value));
    onScreen.forEach(draw);
  });
}

function compare(a, b) {
  const [x, y] = [a, b].map((cell) => Number(cell.split(" ±")[0]));
  return Number.isNaN(x - y) ? a.localeCompare(b, undefined, { numeric: true }) : x - y;
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = heading.closest("table").tBodies[0];
    const value = (row) => row.cells[heading.cellIndex].dataset.value;
    const emptyLast = (a, b) => !value(a) - !value(b);
    body.append(...[...body.rows].sort((a, b) => emptyLast(a, b) || sign * compare(value(a), value(b))));
  });
}
