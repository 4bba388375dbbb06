// Following `--watch`. The page loads itself again when there is a newer edition, but not under the reader's hands.

let [lastTouched, isOutdated, hasHeard] = [0, false, false];
let [busySeconds, longestLook] = [0, 60]; // how long the command has been at one look, and may be

// The command's latest beat, and when it came by this machine's clock, which may differ. Both outlast a reload.
const lastHeard = () => history.state ?? { beat: null, at: Math.min(Date.now(), 1000 * facts.watch.written) };

function heartbeat({ edition, beat, busy }) {
  [hasHeard, busySeconds] = [true, busy];
  const before = lastHeard().beat;
  if (beat === before) return;
  isOutdated = edition !== facts.watch.edition;
  history.replaceState({ beat, at: before === null ? Math.min(Date.now(), 1000 * beat) : Date.now() }, "");
}

function showWhetherFollowing() {
  const [note, { at }] = [document.getElementById("watching"), lastHeard()];
  const isSilent = Date.now() - at > 1000 * Math.max(3 * facts.watch.seconds, 4);
  const isStuck = busySeconds > longestLook;
  let text = `This page follows the runs. They last changed at ${new Date(1000 * facts.watch.written).toLocaleTimeString()}.`;
  if (isSilent) text = `This page may be out of date: samerun report --watch has been silent since ${new Date(at).toLocaleString()}. If it was killed, start it again.`;
  else if (isStuck) text = `This page may be out of date: samerun report --watch has been reading the runs for ${Math.round(busySeconds / 60)} min.`;
  if (note.textContent !== text) note.textContent = text;
  note.classList.toggle("stale", isSilent || isStuck);
  document.title = isSilent || isStuck ? "Out of date: Samerun report" : "Samerun report";
}

function askForNews() {
  const script = Object.assign(document.createElement("script"), { src: `${facts.watch.beacon}?${Date.now()}` });
  script.onload = script.onerror = ({ type }) => {
    isOutdated ||= type === "error" && hasHeard; // the command has ended, and has left its last page
    script.remove();
    showWhetherFollowing();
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
