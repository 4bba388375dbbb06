// The charts. One is drawn when it comes into view, so that a page with hundreds opens at once.

const onScreen = new Set();
const figures = new Map();
const configs = new Map();
let singledOut = null; // the run or the method that the pointer is on in the legend

const longest = Math.max(0, ...Object.values(facts.clocks).map((clock) => clock.time[1].at(-1)));
const [timeUnit, unitSeconds] = longest > 7200 ? ["hours", 3600] : longest > 180 ? ["minutes", 60] : ["seconds", 1];
const axisTitles = { iterations: "iteration", samples: "samples", time: `${timeUnit} of training` };

function alongAxis(run, iterations) {
  if (state.axis === "iterations") return iterations;
  const [known, values] = facts.clocks[run][state.axis];
  let next = 1;
  return iterations.map((iteration) => {
    while (next < known.length - 1 && known[next] < iteration) next += 1;
    const share = (iteration - known[next - 1]) / (known[next] - known[next - 1] || 1);
    const value = values[next - 1] + share * (values[next] - values[next - 1]);
    return state.axis === "time" ? value / unitSeconds : Math.round(value);
  });
}

// An exponential moving average that is not pulled towards zero at its start. A gap stays a gap.
function smoothed(values) {
  let [sum, weight] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    [sum, weight] = [sum * state.smoothing + value, weight * state.smoothing + 1];
    return sum / weight;
  });
}

// A fork's line begins at the last point that it shares with an ancestor who is shown, and so leaves that one's line.
function withoutShared({ x, y }, ancestors, isLine) {
  const [, shared] = ancestors?.find(([name]) => !hiddenRuns.has(name)) ?? [];
  if (shared === undefined) return y;
  const first = isLine ? x.findLast((iteration) => iteration <= shared) : shared;
  return y.map((value, place) => (x[place] < first ? null : value));
}

// The line's height at x, as it is drawn. Beyond its ends, that of the nearest end.
function heightAt(line, x, isLog) {
  const isDrawn = (n) => line.y[n] !== null && (!isLog || line.y[n] > 0);
  const before = line.x.findLastIndex((one, n) => one <= x && isDrawn(n));
  const after = line.x.findIndex((one, n) => one >= x && isDrawn(n));
  if (before < 0 || after < 0) return line.y[Math.max(before, after)] ?? null;
  const share = (x - line.x[before]) / (line.x[after] - line.x[before] || 1);
  const [from, to] = [line.y[before], line.y[after]];
  return isLog ? from * (to / from) ** share : from + share * (to - from);
}

function tracesOf(id, figure) {
  const lines = new Map(); // each run's, for the marks that follow it
  const isInMean = (trace) => isAveraged(figure, trace.meta) && trace.meta !== singledOut;
  const isCross = (trace) => trace.yaxis === "y2";
  const shown = structuredClone(figure.data.filter((trace) => !hiddenRuns.has(trace.meta) && (!isInMean(trace) || isCross(trace))));
  const ofRuns = shown.flatMap(({ means, ancestors, ...trace }) => {
    trace.showlegend = Boolean(trace.name);
    if (singledOut !== null && trace.meta !== singledOut && methodOf.get(trace.meta) !== singledOut) trace.opacity = 0.12;
    colourByMethod(trace);
    if (!figure.curves) return [trace];
    const withOwnLines = ancestors?.filter(([name]) => !isAveraged(figure, name));
    const placed = (points) => ({ ...trace, x: alongAxis(trace.meta, points.x), y: withoutShared(points, withOwnLines, trace.line) });
    if (trace.legendgroup === "marks") {
      const heights = alongAxis(trace.meta, trace.x).map((x) => heightAt(lines.get(trace.meta), x, isLogarithmic(id, figure)));
      return [placed({ x: trace.x, y: heights })];
    }
    const plain = placed(trace);
    if (!trace.line) return [plain];
    const smooths = state.smoothing && figure.smooths;
    const points = smooths ? { x: (means ?? trace).x, y: smoothed((means ?? trace).y) } : trace;
    lines.set(trace.meta, { x: alongAxis(trace.meta, points.x), y: points.y });
    if (!smooths) return [plain];
    const faint = { ...plain, opacity: 0.2 * (trace.opacity ?? 1), showlegend: false, hoverinfo: "skip", hovertemplate: "" };
    return [faint, { ...placed(points), ...(means && { mode: "lines" }) }];
  });
  const ofMethods = facts.methods.filter((method) => hasMean(figure, method)).flatMap((method) => meanTraces(figure, method));
  const isBand = (trace) => trace.legendgroup === "band";
  return [...ofMethods.filter(isBand), ...ofMethods.filter((trace) => !isBand(trace)), ...ofRuns];
}

const isLogarithmic = (id, figure) => state.log.includes(id) !== (figure.layout.yaxis?.type === "log");
const isFixed = (figure) => figure.fixed || figure.wide;
const across = (figure) => (figure.curves ? state.axis : "x");
const unitOf = (axis) => (axis === "time" ? unitSeconds : 1);

function layoutOf(id, figure, traces) {
  const { xaxis = {}, yaxis = {}, ...rest } = structuredClone(figure.layout);
  const zoom = state.zoom[id] ?? {};
  if (figure.curves) Object.assign(xaxis, { title: { text: axisTitles[state.axis] }, hoverformat: ",.10~r" });
  if (zoom[across(figure)]) xaxis.range = zoom[across(figure)].map((end) => end / unitOf(across(figure)));
  if (zoom.y) yaxis.range = [...zoom.y];
  if (!isFixed(figure)) yaxis.type = isLogarithmic(id, figure) ? "log" : "linear";
  if (zoom.y && yaxis.type === "log") {
    const positive = traces.flatMap((trace) => (trace.yaxis ? [] : trace.y)).filter((value) => value > 0);
    const least = positive.reduce((a, b) => Math.min(a, b), zoom.y[1] / 10);
    yaxis.range = zoom.y[1] > 0 ? [zoom.y[0] > 0 ? zoom.y[0] : least, zoom.y[1]].map(Math.log10) : undefined;
  }
  return {
    margin: { l: 52, r: 12, t: 16, b: 40 },
    showlegend: false,
    hovermode: "closest",
    ...rest,
    xaxis: { automargin: true, ...xaxis },
    yaxis: { automargin: true, exponentformat: "e", minorloglabels: "complete", ...yaxis },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}

// The zoom is kept in the values' own units, and in seconds. So it outlasts the log switch, and a new unit of time.
function noteZoom(element, event) {
  const [id, figure, chart] = [element.dataset.id, figures.get(element), element.querySelector(".chart")];
  const zoom = { ...state.zoom[id] };
  for (const [axis, key] of [["xaxis", across(figure)], ["yaxis", "y"]]) {
    const { range, type } = chart.layout[axis];
    if (event[`${axis}.autorange`]) delete zoom[key];
    else if (Object.keys(event).some((name) => name.startsWith(`${axis}.range`))) {
      zoom[key] = range.map((end) => (type === "log" ? 10 ** end : end * unitOf(key)));
    }
  }
  const { [id]: _, ...others } = state.zoom;
  remember({ zoom: Object.keys(zoom).length ? { ...others, [id]: zoom } : others });
}

// Plotly prefers a curve's small points to a large mark, so a mark near the pointer is labelled here instead.
function labelMarks(chart, { target, clientX, clientY }) {
  const [area, { xaxis, yaxis }] = [target.getBoundingClientRect(), chart.layout];
  const share = (value, { type, range }) => ((type === "log" ? Math.log10(value) : value) - range[0]) / (range[1] - range[0]);
  const marks = chart.data.flatMap(({ legendgroup, x, y }, curveNumber) => {
    if (legendgroup !== "marks") return [];
    const distance = (n) => Math.hypot(area.left + share(x[n], xaxis) * area.width - clientX, area.bottom - share(y[n], yaxis) * area.height - clientY);
    return [...x.keys()].filter((n) => y[n] !== null && distance(n) < 12).map((n) => ({ curveNumber, pointNumber: n, away: distance(n) }));
  });
  if (!marks.length) return true;
  const nearest = Math.min(...marks.map(({ away }) => away));
  Plotly.Fx.hover(chart, marks.filter(({ away }) => away < nearest + 0.5));
  return false;
}

// A picture leaves the page's captions and legend behind, so it gets its own.
function download(element, format) {
  const [id, figure] = [element.dataset.id, figures.get(element)];
  const data = tracesOf(id, figure);
  const title = figure.title.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
  const note = figure.smooths && state.smoothing ? ` (smoothed by ${state.smoothing})` : "";
  const below = notesOnMeans(figure, data).join(" ");
  const text = title + note + (below && `<br><sup>${below}</sup>`);
  const layout = { ...layoutOf(id, figure, data), title: { text }, showlegend: true, legend: { traceorder: "normal" }, margin: { t: 70 } };
  const names = data.filter((trace) => trace.showlegend).map((trace) => trace.name.length);
  const size = { width: 900 + 7 * Math.max(0, ...names), height: Math.max(560, 160 + 20 * names.length) };
  const filename = figure.title.replace(/[^\p{L}\p{N}]+/gu, "-");
  return Plotly.downloadImage({ data, layout }, { format, filename, ...size });
}

// A chart keeps one such object. Given another, Plotly builds the chart anew and then draws once more with it, so that
// two drawings in the same frame would undo each other without end.
function configOf(element, figure) {
  const save = (format, icon) => ({ name: `Download as ${format.toUpperCase()}`, icon, click: () => download(element, format) });
  const moves = isFixed(figure) ? [] : ["zoom2d", "pan2d", "autoScale2d"];
  return {
    responsive: true,
    displaylogo: false,
    doubleClick: isFixed(figure) ? false : "autosize",
    modeBarButtons: [[...moves, save("png", Plotly.Icons.camera), save("svg", Plotly.Icons.disk)]],
  };
}

function draw(element) {
  const isNew = !figures.has(element);
  if (isNew) {
    figures.set(element, JSON.parse(element.querySelector("script").textContent));
    configs.set(element, configOf(element, figures.get(element)));
  }
  const [id, figure, chart] = [element.dataset.id, figures.get(element), element.querySelector(".chart")];
  const [traces, box] = [tracesOf(id, figure), element.querySelector("figcaption input")];
  const dragmode = isFixed(figure) ? false : (chart.layout?.dragmode ?? "zoom");
  if (box) box.checked = isLogarithmic(id, figure);
  if (figure.curves) element.querySelector(".of-means").textContent = notesOnMeans(figure, traces).join(" ");
  Plotly.react(chart, traces, { ...layoutOf(id, figure, traces), dragmode }, configs.get(element));
  if (isNew) chart.on("plotly_relayout", (event) => noteZoom(element, event));
  if (isNew && figure.curves) chart.on("plotly_beforehover", (event) => labelMarks(chart, event));
}

let nextDrawing = 0;
function drawSoon() {
  cancelAnimationFrame(nextDrawing);
  nextDrawing = requestAnimationFrame(() => onScreen.forEach(draw));
}
listeners.push(drawSoon);

const watcher = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) onScreen[isIntersecting ? "add" : "delete"](target);
    for (const { target } of changes) if (onScreen.has(target)) draw(target);
  },
  { rootMargin: "300px" },
);
for (const element of all(".chart").map((chart) => chart.parentElement)) {
  const id = element.dataset.id;
  watcher.observe(element);
  element.querySelector("figcaption input")?.addEventListener("change", () => change({ log: toggled(state.log, id, !state.log.includes(id)) }));
}
