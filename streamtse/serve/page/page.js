// What each control does.

import {
  MODEL_RATE,
  WAV_HEADER_BYTES,
  decode,
  openCapture,
  openContext,
  openMicrophone,
  releaseOn,
  toPcm,
  wav,
} from "./audio.js";
import { Call } from "./call.js";
import { TokenError, UNREACHABLE, extract, get, readInfo } from "./service.js";
import {
  duration,
  isExtracting,
  isIn,
  isLive,
  megabytes,
  onChange,
  replace,
  set,
  start,
  state,
  whyNotExtract,
} from "./state.js";
import { darkScheme, find, render } from "./view.js";
import { bars } from "./waveform.js";

const MAX_RECORDED_SECONDS = { voice: 30, mixture: 600 };

const players = document.querySelectorAll("audio");
const infoRead = readInfo((outage) => set({ outage })).then((info) => set({ info, outage: "" }));
const token = () => find("#token input").value.trim();
const stem = (name) => name.replace(/\.\w+$/, "").slice(0, 80);

function pausePlayers(except) {
  for (const player of players) if (player !== except) player.pause();
}

function askForToken(error) {
  if (error instanceof TokenError) find("#token input").select();
  throw error;
}

// The voice and the mixture

/** Put a clip in use once `source(update, signal)` has given its file. */
function loadClip(role, fields, source) {
  replace("result");
  return start(role, fields, async (update, signal) => {
    const file = await source(update, signal);
    update({ phase: "reading" });
    await infoRead;
    update({ phase: "ready", file, ...(await readClip(role, fields.name, file)) });
    if (role === "voice" && !signal.aborted) sendVoice();
  });
}

async function readClip(role, name, file) {
  const { info } = state;
  if (file.size > info.max_upload_bytes) {
    const limit = megabytes(info.max_upload_bytes);
    throw new Error(
      `${name} is ${megabytes(file.size)}, and the limit is ${limit}. Cut or compress it.`,
    );
  }
  const samples = await decode(file).catch(() => {
    throw new Error(`${name} is not audio that this browser can read. Try a WAV or MP3 file.`);
  });
  const seconds = samples.length / MODEL_RATE;
  const most = role === "voice" ? info.max_reference_seconds : info.max_file_seconds;
  if (seconds > most) {
    throw new Error(
      `${name} lasts ${duration(seconds)}, and the limit is ${duration(most)}. Cut it.`,
    );
  }
  if (role === "voice" && seconds < info.min_reference_seconds) {
    throw new Error(`${name} is under ${duration(info.min_reference_seconds)}. Give about 5 s.`);
  }
  return { samples, seconds, bars: bars(samples) };
}

async function record(role, update, signal) {
  const finished = new AbortController();
  const until = AbortSignal.any([signal, finished.signal]);
  const finish = () => finished.abort();
  const context = openContext(until);
  const blocks = [];
  const microphone = await openMicrophone(context, until, finish);
  const capture = await openCapture(context, until, (samples) => {
    const seconds = Math.floor((blocks.push(toPcm(samples)) * samples.length) / context.sampleRate);
    if (seconds >= MAX_RECORDED_SECONDS[role]) finish();
    else if (seconds !== state[role].seconds) update({ seconds });
  }).catch(() => Promise.reject(new Error(UNREACHABLE)));
  microphone.connect(capture);
  update({ phase: "recording", seconds: 0, finish });
  await new Promise((resolve) => releaseOn(until, resolve));
  if (!blocks.length) throw new Error("Nothing was recorded. Speak before you press Stop.");
  return wav(blocks, context.sampleRate);
}

function toggleRecording(role) {
  if (isIn(role, "recording")) return state[role].finish();
  if (isIn(role, "opening")) return replace(role);
  pausePlayers();
  loadClip(role, { phase: "opening", name: `recorded-${role}.wav` }, (...task) =>
    record(role, ...task),
  );
}

function removeClip(role) {
  replace("result");
  replace(role);
  if (role === "voice") sendVoice();
}

async function runDemo(speaker) {
  const load = (role, name) =>
    loadClip(role, { phase: "reading", name }, () => get(`demo/${name}`));
  const loading = [load("voice", `${speaker}-reference.ogg`), load("mixture", "mixture.ogg")];
  const { voice, mixture } = state;
  await Promise.all(loading);
  if (state.voice === voice && state.mixture === mixture) extractMixture();
}

// The result

function extractMixture() {
  if (whyNotExtract() || isExtracting()) return;
  const { voice, mixture } = state;
  start("result", { phase: "uploading", uploaded: 0, seconds: 0 }, async (update, signal) => {
    const began = Date.now();
    const clock = setInterval(
      () => update({ seconds: Math.round((Date.now() - began) / 1000) }),
      1000,
    );
    const onUpload = (uploaded) =>
      update({ uploaded, phase: uploaded < 1 ? "uploading" : "extracting" });
    const request = {
      voice: voice.file,
      mixture: mixture.file,
      seconds: mixture.seconds,
      token: token(),
    };
    const file = await extract({ ...request, signal, onUpload })
      .catch(askForToken)
      .finally(() => clearInterval(clock));
    const name = `${stem(mixture.name)}__${stem(voice.name)}.wav`;
    update({ bars: bars(await decode(file)), phase: "done", file, name });
  });
}

function useToken() {
  start("token", { phase: "checking" }, async (update) => {
    await get("metrics", token());
    update({ phase: "accepted" });
    if (!isIn("result", "done")) extractMixture();
  });
}

// Live

function goLive(samples) {
  pausePlayers();
  start("live", { phase: "connecting" }, async (update, signal) => {
    const call = new Call(signal, update);
    update({ call });
    call.setBypass(state.bypass);
    sendVoice();
    await call.run(token(), samples).catch(askForToken);
    if (!signal.aborted) stopLive();
  });
}

/** End the call, and leave its picture and figures on the page. */
function stopLive() {
  if (isLive()) replace("live", { ...state.live, phase: "ended" });
}

function sendVoice() {
  if (!isLive()) return;
  const voice = isIn("voice", "ready") ? state.voice : null;
  let file = voice?.file;
  if (file?.size > state.info.max_message_bytes) {
    // The service wants only five seconds, so the start of a long voice is enough.
    const fitting = Math.floor((state.info.max_message_bytes - WAV_HEADER_BYTES) / 2);
    file = wav([toPcm(voice.samples.subarray(0, fitting))], MODEL_RATE);
  }
  state.live.call.setVoice(file);
  set({ live: Object.assign(state.live, { voice, enrolled: false }) });
}

// Controls

function onClick(selector, action) {
  // A double click is one click. Its second half would land on Stop or Cancel.
  find(selector).onclick = (event) => event.detail > 1 || action();
}

for (const role of ["voice", "mixture"]) {
  const picker = find(`#${role} input`);
  picker.onchange = () => {
    const [file] = picker.files;
    picker.value = ""; // so that picking the same file again is a change
    if (file) loadClip(role, { phase: "reading", name: file.name }, () => file);
  };
  onClick(`#${role} .record`, () => toggleRecording(role));
  onClick(`#${role} .remove`, () => removeClip(role));
}
for (const speaker of ["woman", "man"]) onClick(`#demo [value=${speaker}]`, () => runDemo(speaker));
onClick("#result .extract", extractMixture);
onClick("#result .cancel", () => replace("result", { phase: "cancelled" }));
onClick("#live .speak", () => goLive());
onClick("#live .replay", () => goLive(state.mixture.samples));
onClick("#live .stop", stopLive);
find("#live input").onchange = ({ target: { checked: bypass } }) => {
  set({ bypass });
  if (isLive()) state.live.call.setBypass(bypass);
};
find("#token").onsubmit = (event) => {
  event.preventDefault();
  useToken();
};
find("#token input").oninput = () => replace("token", { phase: "typed" });
for (const player of players) {
  player.onplay = () => {
    pausePlayers(player);
    stopLive();
  };
}
// The browser may keep a page that has been left, so that Back is quick. It must not keep listening.
addEventListener("pagehide", () => {
  stopLive();
  for (const role of ["voice", "mixture"]) if (isIn(role, "opening", "recording")) replace(role);
  if (isExtracting()) replace("result", { phase: "cancelled" });
});
addEventListener("resize", render);
darkScheme.addEventListener("change", render);
onChange(render);
