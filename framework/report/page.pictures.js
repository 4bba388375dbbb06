// The galleries of pictures and of texts, and the dialog that enlarges a picture.

const dialog = document.querySelector("dialog");
let enlarged = null; // its gallery and its name

const keyOf = (gallery) => `${keys.get(gallery.dataset.run)} ${gallery.dataset.name}`;

function frameOf(gallery) {
  const find = (iteration) => all(".frame", gallery).find((frame) => frame.dataset.iter === iteration);
  return find(state.frames[keyOf(gallery)]) ?? find(gallery.dataset.first);
}

function goTo(gallery, place) {
  const frame = all(".frame", gallery)[place];
  if (frame) change({ frames: { ...state.frames, [keyOf(gallery)]: frame.dataset.iter } });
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

// Where each arrow key leads, if anywhere. With a single iteration, all four step through its pictures.
function destinations() {
  const [frames, frame] = [all(".frame", enlarged.gallery), frameOf(enlarged.gallery)];
  const names = all("figure", frame).map((figure) => figure.dataset.name);
  const toPicture = (by) => {
    const name = names[names.indexOf(enlarged.name) + by];
    return name === undefined ? null : { place: frames.indexOf(frame), name };
  };
  const toFrame = (by) => {
    const place = frames.indexOf(frame) + by;
    return frames[place] ? { place, name: enlarged.name } : null;
  };
  const sideways = frames.length > 1 ? toFrame : toPicture;
  return { ArrowLeft: sideways(-1), ArrowRight: sideways(1), ArrowUp: toPicture(-1), ArrowDown: toPicture(1) };
}

function follow(key) {
  const destination = destinations()[key];
  if (!destination) return;
  enlarged.name = destination.name;
  goTo(enlarged.gallery, destination.place);
}

function showEnlarged() {
  for (const button of all("[data-key]", dialog)) button.disabled = !destinations()[button.dataset.key];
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
for (const button of all("[data-key]", dialog)) button.addEventListener("click", () => follow(button.dataset.key));
// On the window, because the focus leaves the dialog when the picture that had it is replaced.
addEventListener("keydown", (event) => {
  if (!dialog.open || !event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
  event.preventDefault();
  follow(event.key);
});
dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close());
