// Makes the page show the state. Nothing else writes to the document.

import { duration, isExtracting, isIn, isLive, megabytes, state, whyNotExtract } from "./state.js";
import { draw } from "./waveform.js";

export const find = (selector) => document.querySelector(selector);
const NONE = "–";
const shown = new WeakMap();
export const darkScheme = matchMedia("(prefers-color-scheme: dark)");

/** Whether `values` differ from those that this element was last drawn from. */
function changed(element, ...values) {
  const before = shown.get(element);
  shown.set(element, values);
  return !before || values.some((value, i) => value !== before[i]);
}

function write(selector, text) {
  // A screen reader would read a status again, even if it were set to the same words.
  if (find(selector).textContent !== text) find(selector).textContent = text;
}

function say(name, text) {
  const isFault = isIn(name, "failed");
  write(`#${name} [role=status]`, isFault ? state[name].error.message : text);
  find(`#${name} [role=status]`).classList.toggle("fault", isFault);
}

function showWaveform(name, front, back) {
  const canvas = find(`#${name} canvas`);
  if (changed(canvas, front, back, canvas.clientWidth, darkScheme.matches))
    draw(canvas, front, back);
}

function showPlayer(name, file) {
  const player = find(`#${name} audio`);
  if (!changed(player, file)) return;
  URL.revokeObjectURL(player.src);
  player.removeAttribute("src");
  if (file) player.src = URL.createObjectURL(file);
  player.load();
}

function showClip(name) {
  const clip = state[name] ?? {};
  const recording = isIn(name, "opening", "recording");
  write(`#${name} .record`, recording ? "Stop" : "Record");
  find(`#${name} .record`).classList.toggle("recording", recording);
  find(`#${name} .remove`).hidden = !isIn(name, "reading", "ready");
  const texts = {
    opening: "Waiting for the microphone…",
    recording: `Recording: ${clip.seconds} s`,
    reading: `Reading ${clip.name}…`,
    ready: `${clip.name}, ${duration(clip.seconds ?? 0)}`,
  };
  say(name, texts[clip.phase] ?? `No ${name} yet.`);
  showWaveform(name, clip.bars);
  showPlayer(name, clip.file);
}

function showResult() {
  const result = state.result ?? {};
  const obstacle = whyNotExtract();
  find("#result .extract").disabled = Boolean(obstacle);
  find("#result .extract").hidden = isExtracting();
  find("#result .cancel").hidden = find("progress").hidden = !isExtracting();
  if (isIn("result", "uploading")) find("progress").value = result.uploaded;
  else find("progress").removeAttribute("value");
  write("#result .elapsed", isExtracting() ? `${result.seconds} s` : "");
  const texts = {
    uploading: "Uploading…",
    extracting: "Extracting…",
    cancelled: "Cancelled.",
    done: `Done: ${result.name}`,
  };
  say("result", texts[result.phase] ?? (obstacle || "Ready to extract."));
  showWaveform("result", result.bars, result.bars && state.mixture?.bars);
  showPlayer("result", result.file);
  const link = {
    hidden: !result.file,
    href: find("#result audio").src,
    download: result.name ?? "",
  };
  Object.assign(find("#result a"), link);
}

function describeLive() {
  const live = state.live ?? {};
  if (state.info && !state.info.chunk_ms) return "This service's model takes only whole files.";
  if (live.phase === "connecting") return "Connecting…";
  if (live.phase !== "running") {
    const voice = isIn("voice", "ready") ? "Ready." : "It will learn the first voice it hears.";
    return isIn("mixture", "ready") ? voice : `${voice} No mixture to stream yet.`;
  }
  if (state.bypass) return "Bypassed: this is the input, with the same delay.";
  if (live.enrolled) return `Keeping ${live.voice?.name ?? "the voice that it has learnt"}.`;
  return live.voice ? `Enrolling ${live.voice.name}…` : "Listening. Speak alone for a few seconds.";
}

function showLive() {
  const live = state.live ?? {};
  const ms = (seconds) => (seconds ? `${Math.round(1000 * seconds)} ms` : NONE);
  find("#live .speak").disabled = !state.info?.chunk_ms;
  find("#live .replay").disabled = !(state.info?.chunk_ms && isIn("mixture", "ready"));
  find("#live .speak").hidden = find("#live .replay").hidden = isLive();
  find("#live .stop").hidden = !isLive();
  find("#live input").checked = state.bypass;
  say("live", describeLive());
  showWaveform("live", live.output, live.input);
  find("meter").value = isLive() ? (live.activity ?? 0) : 0;
  write("#live .delay", ms(live.delaySeconds));
  write("#live .held", ms(live.heldSeconds));
  write("#live .late", `${live.lateChunks ?? NONE}`);
}

function showService() {
  const { info, outage } = state;
  find("#outage").hidden = !outage;
  write("#outage", outage);
  find("#token").hidden = !info?.needs_token;
  const texts = { checking: "Checking…", accepted: "The token is right." };
  say("token", texts[state.token?.phase] ?? (state.token ? "" : "This service needs its token."));
  if (!info) return;
  const { min_reference_seconds: least, max_reference_seconds: most } = info;
  write("#voice .limits", `From ${duration(least)} to ${duration(most)}.`);
  write(
    "#mixture .limits",
    `Up to ${duration(info.max_file_seconds)} and ${megabytes(info.max_upload_bytes)}.`,
  );
}

export function render() {
  showService();
  showClip("voice");
  showClip("mixture");
  showResult();
  showLive();
}
