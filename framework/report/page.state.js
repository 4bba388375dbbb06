"use strict";

// All that the reader has chosen lives in the address. So it comes back after Back or a reload, and can be passed on.
// The controls are always set from it, because browsers differ in what they restore by themselves.

const facts = JSON.parse(document.getElementById("facts").textContent);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const defaults = () => ({ hidden: [], filter: "", curves: "means", axis: "iterations", smoothing: 0, log: [], zoom: {}, frames: {}, sort: {} });
const listeners = [];
let state = defaults();
let hiddenRuns = new Set(); // by their boxes or by the filter

// The address names a run by its key, because one more run can change the short names of all.
const keys = new Map(facts.keys);

function readState() {
  try {
    state = { ...defaults(), ...JSON.parse(decodeURIComponent(location.hash.slice(1)) || "{}") };
  } catch {
    state = defaults();
  }
  listeners.forEach((listener) => listener());
}

function remember(changes) {
  Object.assign(state, changes);
  const usual = defaults();
  const chosen = Object.entries(state).filter(([key, value]) => JSON.stringify(value) !== JSON.stringify(usual[key]));
  history.replaceState(history.state, "", `#${chosen.length ? encodeURIComponent(JSON.stringify(Object.fromEntries(chosen))) : ""}`);
}

function change(changes) {
  remember(changes);
  listeners.forEach((listener) => listener());
}

const toggled = (list, item, isIn) => [...list.filter((other) => other !== item), ...(isIn ? [item] : [])];
