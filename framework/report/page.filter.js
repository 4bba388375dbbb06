// The filter box. It takes what the table of runs shows, in any case and with any spacing.
// A metric may be named with or without the evaluation that its heading gives.

const tidy = (text) => text.toLowerCase().replace(/\s*\((best|last|best or last)\)/g, "").replace(/\s*([=,:])\s*/g, "$1").replace(/\s+/g, " ").trim();
const columns = all("#runs th").map((heading) => tidy(heading.textContent));
const cellsOf = new Map(
  all("#runs tbody tr").map((row) => [
    row.dataset.run,
    [...row.cells].map((cell, n) => ({ column: columns[n], shown: tidy(cell.lastElementChild.textContent), exact: cell.dataset.value })),
  ]),
);

const isNumber = (text) => text !== "" && !Number.isNaN(Number(text));
const hasValue = ({ shown, exact }, value) => value === shown || (isNumber(value) && [shown, exact].some((one) => isNumber(one) && Number(one) === Number(value)));

// A word is key=value, a part of the run's name, a cell's number, or a part of a cell's text.
function hasWord(cells, word) {
  const named = cells.find((cell) => word.startsWith(`${cell.column}=`));
  if (named) return hasValue(named, word.slice(named.column.length + 1));
  return cells[0].shown.includes(word) || cells.some((cell) => (isNumber(word) ? hasValue(cell, word) : cell.shown.includes(word)));
}

function passesFilter(run) {
  const cells = cellsOf.get(run);
  let rest = ` ${tidy(state.filter)} `;
  for (const { column, shown } of cells) rest = rest.replace(` ${column}=${shown} `, " "); // first, as both may have spaces
  return rest.split(" ").every((word) => hasWord(cells, word));
}
