// The buttons that copy the paper's table.

// A browser may refuse, as on a page that is served without HTTPS. The text is then shown, and copied the old way.
async function copy(text, box) {
  box.hidden = true;
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    Object.assign(box, { value: text, hidden: false }).select();
    return document.execCommand("copy");
  }
}

for (const button of all("[data-copy]")) {
  button.addEventListener("click", async () => {
    const form = button.dataset.copy;
    const isCopied = await copy(facts.paper[form], document.querySelector("#paper textarea"));
    const needs = form === "LaTeX" ? " It needs \\usepackage{booktabs}." : "";
    document.querySelector("#paper output").value = (isCopied ? `Copied as ${form}.` : "Copy it from the box below.") + needs;
  });
}
