// The galleries of pictures and of texts, and the dialog that enlarges a picture.

const dialog = document.querySelector("dialog");
let enlarged = null; // its gallery and its name

function frameOf(gallery) {
  const find = (iteration) => all(".frame", gallery).find((frame) => frame.dataset.iter === iteration);
  return find(state.frames[gallery.dataset.id]) ?? find(gallery.dataset.first);
}

function goTo(gallery, place) {
  const frame = all(".frame", gallery)[place];
  if (frame) change({ frames: { ...state.frames, [gallery.dataset.id]: frame.dataset.iter } });
}

function showFrames() {
  for (const gallery of all(".gallery")) {
    const [frames, shown] = [all(".frame", gallery), frameOf(gallery)];
    for (const frame of frames) frame.hidden = frame !== shown;
    gallery.querySelector("input").value = frames.indexOf(shown);
    gallery.querySelector("output").value = shown.dataset.label;
  }
  if (dialog.open) showEnlarged();
}
listeners.push(showFrames);

function showEnlarged() {
  const frame = frameOf(enlarged.gallery);
  const picture = all("figure", frame).find((figure) => figure.dataset.name === enlarged.name);
  const parts = picture ? [picture, frame.querySelector(".classes")].map((part) => part.cloneNode(true)) : ["There is none of that name here."];
  dialog.querySelector("b").textContent = `${enlarged.gallery.dataset.run}, ${frame.dataset.label}`;
  dialog.lastElementChild.replaceChildren(...parts);
  const image = dialog.querySelector("img");
  if (!image) return;
  const fit = () => {
    const scale = Math.min((0.9 * innerWidth) / image.naturalWidth, (0.76 * innerHeight) / image.naturalHeight);
    Object.assign(image.style, { width: `${scale * image.naturalWidth}px`, imageRendering: scale > 2 ? "pixelated" : "auto" });
  };
  Object.assign(image, { loading: "eager", onload: fit });
  if (image.complete) fit();
}

const step = (by) => goTo(enlarged.gallery, all(".frame", enlarged.gallery).indexOf(frameOf(enlarged.gallery)) + by);

for (const gallery of all(".gallery")) {
  gallery.querySelector("input").addEventListener("input", (event) => goTo(gallery, event.target.valueAsNumber));
  for (const button of all("figure button", gallery)) {
    button.addEventListener("click", () => {
      enlarged = { gallery, name: button.parentElement.dataset.name };
      showEnlarged();
      dialog.showModal();
    });
  }
}
for (const button of all("[data-step]", dialog)) button.addEventListener("click", () => step(Number(button.dataset.step)));
dialog.addEventListener("keydown", ({ key }) => key.startsWith("Arrow") && step({ ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0));
dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close());
