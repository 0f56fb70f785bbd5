// All that the page knows. view.js draws it, and page.js changes it.
//
// The voice, the mixture, the result and the live call are each a task, or null. Starting a task
// aborts the one that it replaces, whose later updates are ignored. So slow work can never put an
// old recording or result under a new name.

export const state = {
  info: null, // the service's limits
  outage: "", // why they could not be read
  token: null, // phase: typed, checking, accepted or failed
  voice: null, // phase: opening, recording, reading, ready or failed
  mixture: null, // the same
  result: null, // phase: uploading, extracting, done, cancelled or failed
  live: null, // phase: connecting, running, ended or failed
  bypass: false,
};

let render = () => {};

export function onChange(listener) {
  render = listener;
  render();
}

export function set(fields) {
  Object.assign(state, fields);
  render();
}

/** Abort the task called `name`, and put `fields` in its place. */
export function replace(name, fields = null) {
  state[name]?.controller?.abort();
  set({ [name]: fields });
}

/** Run `work(update, signal)` as the task called `name`. If it throws, the task has failed. */
export async function start(name, fields, work) {
  const controller = new AbortController();
  const task = { ...fields, controller };
  const update = (changes) => {
    if (controller.signal.aborted) return;
    Object.assign(task, changes);
    render();
  };
  replace(name, task);
  try {
    await work(update, controller.signal);
  } catch (error) {
    if (!controller.signal.aborted) replace(name, { phase: "failed", error });
  }
}

export const isIn = (name, ...phases) => phases.includes(state[name]?.phase);
export const isExtracting = () => isIn("result", "uploading", "extracting");
export const isLive = () => isIn("live", "connecting", "running");

export const megabytes = (bytes) => `${+(bytes / 1e6).toFixed(1)} MB`;
export const duration = (s) => (s < 120 ? `${+s.toFixed(1)} s` : `${+(s / 60).toFixed(1)} minutes`);

/** Return why there can be no extraction now, or "" if there can. */
export function whyNotExtract() {
  const { info, voice, mixture } = state;
  if (!info) return "Waiting for the service.";
  const missing = ["voice", "mixture"].filter((name) => !isIn(name, "ready"));
  if (missing.length) return `This needs the ${missing.join(" and the ")}.`;
  const size = voice.file.size + mixture.file.size;
  if (size > info.max_upload_bytes) {
    const limit = megabytes(info.max_upload_bytes);
    return `The two files make ${megabytes(size)}, and the limit is ${limit}. Cut or compress one.`;
  }
  return "";
}
