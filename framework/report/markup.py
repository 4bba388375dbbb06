"""A paper's table for a terminal, in Markdown and in LaTeX. What came from a user stays text in each."""

import re
import unicodedata

from framework.report.formats import aligned, printable
from framework.report.paper import INCOMPLETE, PaperTable

_MARKDOWN = re.compile(r"[\\`*|<>&$~\[\]]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word is only that
_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # which after \\ or \midrule would be an argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "→": r"$\rightarrow$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    INCOMPLETE: r"$^\dagger$",
}
_GREEK = re.compile(
    r"GREEK (?:SMALL LETTER (?!OMICRON)(\w+)|CAPITAL LETTER (GAMMA|DELTA|THETA|LAMDA|XI|PI|SIGMA|PHI|PSI|OMEGA))"
)


def as_plain(table: PaperTable) -> str:
    lines = [table.header, *([cell.text for cell in row] for row in table.rows)]
    text = aligned([[printable(cell) for cell in line] for line in lines])
    return "\n".join([text, *([""] if table.notes else []), *map(printable, table.notes)]) + "\n"


def as_markdown(table: PaperTable) -> str:
    rows = [
        [f"**{_markdown(cell.text)}**" if cell.bold else _markdown(cell.text) for cell in row] for row in table.rows
    ]
    rule = ["---" if place < table.label_count else "---:" for place in range(len(table.header))]
    lines = [f"| {' | '.join(line)} |" for line in (list(map(_markdown, table.header)), rule, *rows)]
    # A note may begin with a row's name, which must not make it a heading or a list.
    notes = [re.sub(r"^(\d*)([-+#.)])", r"\1\\\2", _markdown(note).lstrip()) for note in table.notes]
    return "\n\n".join(["\n".join(lines), *notes]) + "\n"


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def as_latex(table: PaperTable) -> str:
    """A `tabular` alone, so that it fits into any `table`. It needs booktabs, and its notes are comments."""
    count = len(table.header)
    lines = [f"% {printable(note)}" for note in table.notes]
    lines += [rf"\begin{{tabular}}{{{'l' * table.label_count}{'r' * (count - table.label_count)}}}", r"\toprule"]
    lines += [" & ".join(map(_latex, table.header)) + r" \\", r"\midrule"]
    for row in table.rows:
        texts = [_latex(cell.text) if n < table.label_count else _figure(cell.text) for n, cell in enumerate(row)]
        cells = [rf"\textbf{{{text}}}" if cell.bold else text for text, cell in zip(texts, row, strict=True)]
        lines.append(" & ".join(cells) + r" \\")
    lines.append(r"\bottomrule")
    if any(INCOMPLETE in cell.text for row in table.rows for cell in row[table.label_count :]):
        lines.append(rf"\multicolumn{{{count}}}{{l}}{{\footnotesize {_latex(INCOMPLETE)} Some runs are missing.}} \\")
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(char) or _greek(char) for char in unicodedata.normalize("NFC", printable(text)))
    return re.sub(r"([-',])(?=\1)|^(?=\()", r"\g<0>{}", escaped)  # no ligature, and no argument of a rule


def _figure(text: str) -> str:
    return _latex(text).replace("{[}", "[").replace("{]}", "]").replace("-", "$-$")


def _greek(char: str) -> str:
    """pdfLaTeX has Greek letters only in formulas."""
    if not (match := _GREEK.fullmatch(unicodedata.name(char, ""))):
        return char
    name = (match[1] or match[2]).lower().replace("lamda", "lambda")
    return f"$\\{name if match[1] else name.title()}$" if "\u0391" <= char <= "\u03c9" else char
