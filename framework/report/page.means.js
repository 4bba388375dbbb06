// The seeds and folds of one method as a mean curve, in a band of one standard deviation.

const methodOf = new Map(facts.methods.flatMap((method) => method.runs.map((run) => [run, method])));
const shownMembers = (method) => method.members.filter((run) => !hiddenRuns.has(run));

// While means are shown, a run has its method's colour in every chart, as it has in the legend.
const ownColours = new Map(facts.colours);
function colourByMethod({ meta, line, marker }) {
  if (state.curves !== "means" || !methodOf.has(meta)) return;
  for (const part of [line, marker]) if (part?.color && part.color === ownColours.get(meta)) part.color = methodOf.get(meta).line.color;
}

// The only run of a method that is shown is drawn as itself, with its marks, if the page has that curve.
function hasMean(figure, method) {
  const shown = shownMembers(method);
  return Boolean(figure.curves) && state.curves === "means" && (shown.length > 1 || (shown.length === 1 && !figure.data.some(({ meta }) => meta === shown[0])));
}
const isAveraged = (figure, run) => methodOf.has(run) && hasMean(figure, methodOf.get(run));

// A curve's values at other places, on the straight lines between its points. It has none beyond its ends or in a gap.
function resampled({ x, y }, places) {
  let next = 0;
  return places.map((place) => {
    while (next < x.length && x[next] < place) next += 1;
    if (x[next] === place) return y[next];
    if (next === 0 || next === x.length || y[next - 1] === null || y[next] === null) return null;
    return y[next - 1] + ((place - x[next - 1]) / (x[next] - x[next - 1])) * (y[next] - y[next - 1]);
  });
}

// Where any of the curves has a point. If those are many, then some of them, and all where a curve begins or ends.
function sharedPlaces(curves) {
  const places = [...new Set(curves.flatMap((curve) => curve.x))].sort((a, b) => a - b);
  const ends = new Set(curves.flatMap(({ x, y }) => x.filter((_, n) => [y[n - 1], y[n], y[n + 1]].some((value) => (value ?? null) === null))));
  const every = Math.ceil(places.length / 1000);
  return places.filter((place, n) => n % every === 0 || ends.has(place));
}

// The mean, cut into pieces that each have the same runs throughout. So no line joins the means of different runs.
function piecesOfMean(curves) {
  const places = sharedPlaces(curves);
  const rows = curves.map((curve) => resampled(curve, places));
  const pieces = [];
  const add = (n, present) => {
    if (pieces.at(-1)?.present.length !== present.length || pieces.at(-1).present.some((row, k) => row !== present[k])) pieces.push({ present, points: [] });
    const { points } = pieces.at(-1);
    if (points.at(-1)?.x === places[n]) return;
    const mean = present.reduce((sum, row) => sum + row[n], 0) / present.length;
    const squares = present.reduce((sum, row) => sum + (row[n] - mean) ** 2, 0);
    points.push({ x: places[n], mean, deviation: present.length > 1 ? Math.sqrt(squares / (present.length - 1)) : null });
  };
  for (const n of places.keys()) {
    add(n, rows.filter((row) => row[n] !== null));
    if (n + 1 === places.length) break;
    const onTheWay = rows.filter((row) => row[n] !== null && row[n + 1] !== null);
    add(n, onTheWay);
    add(n + 1, onTheWay);
  }
  return pieces.filter(({ present }) => present.length).map(({ present, points }) => ({ count: present.length, points }));
}

const curvesToAverage = (figure, method) => (figure.toAverage ?? []).filter(({ run }) => methodOf.get(run) === method && !hiddenRuns.has(run));

// Folds differ a little in size, so the same epoch ends at other iterations. Their points then go together by number.
function goByNumber(curves, method) {
  const [first] = curves;
  const areAlike = curves.every(({ run, x }) => method.finishedFolds.includes(run) && x.length === first.x.length);
  return areAlike && curves.some(({ x }) => x.some((iteration, n) => iteration !== first.x[n]));
}

function placedCurves(figure, method) {
  const given = curvesToAverage(figure, method);
  const curves = given.map(({ run, x, y }) => ({ x: alongAxis(run, x), y: figure.smooths ? smoothed(y) : y }));
  if (!goByNumber(given, method)) return curves;
  const means = curves[0].x.map((_, n) => curves.reduce((sum, { x }) => sum + x[n], 0) / curves.length);
  return curves.map(({ y }) => ({ x: state.axis === "time" ? means : means.map(Math.round), y }));
}

function meanTraces(figure, method) {
  const curves = placedCurves(figure, method);
  if (!curves.length) return [];
  const [pieces, total] = [piecesOfMean(curves), shownMembers(method).length];
  const hasFewPoints = curves.every((curve) => curve.x.length < 30) && state.axis !== "time";
  const opacity = singledOut === null || singledOut === method || methodOf.get(singledOut) === method ? 1 : 0.12;
  const joined = (some, valuesOf) => some.flatMap((piece, n) => [...(n ? [null] : []), ...valuesOf(piece)]);
  const common = { meta: method.name, opacity, showlegend: false };

  const banded = pieces.filter(({ count, points }) => count > 1 && points.length > 1);
  const around = (points, edge) => [...points.map((point) => edge(point, 1)), ...points.map((point) => edge(point, -1)).reverse()];
  const band = {
    ...common,
    legendgroup: "band",
    x: joined(banded, ({ points }) => around(points, ({ x }) => x)),
    y: joined(banded, ({ points }) => around(points, ({ mean, deviation }, side) => mean + side * deviation)),
    mode: "none",
    fill: "toself",
    fillcolor: `${method.line.color}2e`,
    hoverinfo: "skip",
  };
  const line = (legendgroup, some, style) => {
    const each = (valueOf) => joined(some, (piece) => piece.points.map((point) => valueOf(point, piece)));
    const spread = (deviation) => (deviation === null ? "" : ` ± ${Number(deviation.toPrecision(2))}`);
    const isAlone = ({ points }) => points.length === 1;
    return {
      ...common,
      legendgroup,
      x: each(({ x }) => x),
      y: each(({ mean }) => mean),
      text: each(({ deviation }) => spread(deviation)),
      customdata: each((_, { count }) => (count === total ? count : `${count} of ${total}`)),
      mode: hasFewPoints || some.some(isAlone) ? "lines+markers" : "lines",
      line: { ...method.line, ...style },
      marker: { size: each((_, piece) => (hasFewPoints || isAlone(piece) ? 5 : 0)).map(Number), opacity: 1, line: { width: 0 } },
      // A single point has no stretch to shade, so a bar shows its deviation.
      error_y: { array: each(({ deviation }) => deviation), visible: pieces.every(isAlone), thickness: 1 },
      hovertemplate: `${method.label}<br>%{y:.5g}%{text} at %{x}<br>mean of %{customdata} run(s)<extra></extra>`,
    };
  };
  const whole = line("mean", pieces.filter(({ count }) => count === total), { width: 2 });
  const partial = line("partial", pieces.filter(({ count }) => count < total), { width: 1.5, dash: "dot" });
  const lines = [whole, partial].filter(({ x }) => x.length);
  if (lines.length) Object.assign(lines[0], { name: `${method.label} (n = ${total})`, showlegend: true });
  return [...(banded.length ? [band] : []), ...lines];
}

// What a reader could not tell from the chart alone. It stands below the chart, and in a downloaded picture.
function notesOnMeans(figure, traces) {
  if (!traces.some(({ legendgroup }) => legendgroup === "mean" || legendgroup === "partial")) return [];
  const stretch = Math.max(...figure.toAverage.filter(({ run }) => !hiddenRuns.has(run)).map(({ stretch }) => stretch));
  return [
    "Mean ± one standard deviation over seeds and folds.",
    ...(traces.some(({ legendgroup }) => legendgroup === "partial") ? ["Dotted where only some of the runs have a value."] : []),
    ...(facts.methods.some((method) => goByNumber(curvesToAverage(figure, method), method)) ? ["The folds differ in length, so a point is at their mean position."] : []),
    ...(stretch > 1 ? [`Each run is first averaged over up to ${stretch.toLocaleString("en")} iterations.`] : []),
  ];
}
