const RATE = 16000;
const clips = {};
const part = (section, tag) => document.querySelector(`#${section} ${tag}`);
const say = (text) => (document.querySelector("#status").textContent = text);

// The browser decodes, so whatever it can play or record will do.
async function decode(blob) {
  const audio = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await blob.arrayBuffer());
  const mono = new Float32Array(audio.length);
  for (let channel = 0; channel < audio.numberOfChannels; channel++)
    audio.getChannelData(channel).forEach((x, i) => (mono[i] += x / audio.numberOfChannels));
  return mono;
}

function wav(samples) {
  const pcm = Int16Array.from(samples, (x) => Math.max(-32768, Math.min(32767, Math.round(x * 32768))));
  const words = (...values) => new Uint32Array(values);
  const format = words(16, 0x10001, RATE, 2 * RATE, 0x100002); // 16-bit mono PCM
  return new Blob(["RIFF", words(36 + pcm.byteLength), "WAVEfmt ", format, "data", words(pcm.byteLength), pcm]);
}

function show(section, blob, layers) {
  const canvas = part(section, "canvas"), pen = canvas.getContext("2d"), { width, height } = canvas;
  const peak = (samples) => samples.reduce((most, x) => Math.max(most, Math.abs(x)), 1e-6);
  pen.clearRect(0, 0, width, height);
  const scale = layers.length && height / peak(layers[0]);
  layers.forEach((samples, layer) => {
    pen.fillStyle = layer === layers.length - 1 ? "#2a7de1" : "#8888";
    for (let x = 0, step = samples.length / width; x < width; x++) {
      const size = scale * peak(samples.subarray(x * step, (x + 1) * step + 1));
      pen.fillRect(x, (height - size) / 2, 1, size);
    }
  });
  const player = part(section, "audio");
  URL.revokeObjectURL(player.src);
  player.src = blob ? URL.createObjectURL(blob) : "";
}

async function accept(section, blob, name) {
  delete clips[section];
  part("result", "a").hidden = true;
  for (const outdated of [section, "result"]) show(outdated, null, []);
  try {
    show(section, blob, [(clips[section] = await decode(blob))]);
    say(`${name}: ${(clips[section].length / RATE).toFixed(1)} s`);
  } catch {
    say(`${name} is not audio that this browser can read. Try a WAV or MP3 file.`);
  }
  part("result", "button").disabled = !(clips.reference && clips.mixture);
}

for (const section of ["reference", "mixture"]) {
  const button = part(section, "button");
  let recorder;
  part(section, "input").onchange = ({ target: { files: [file] } }) => file && accept(section, file, file.name);
  button.onclick = async () => {
    if (recorder?.state === "recording") return recorder.stop();
    try {
      // The browser's own clean-up would fight the model.
      const audio = { echoCancellation: false, noiseSuppression: false };
      recorder = new MediaRecorder(await navigator.mediaDevices.getUserMedia({ audio }));
    } catch {
      return say("Recording needs a microphone, your permission, and HTTPS or localhost.");
    }
    recorder.ondataavailable = ({ data }) => {
      recorder.stream.getTracks().forEach((track) => track.stop());
      button.textContent = "Record";
      accept(section, data, "The recording");
    };
    recorder.start();
    button.textContent = "Stop";
  };
}

part("result", "button").onclick = async ({ target: button }) => {
  const body = new FormData(), { mixture } = clips;
  for (const [name, samples] of Object.entries(clips)) body.append(name, wav(samples));
  button.disabled = true;
  say("Extracting…");
  try {
    const headers = { Authorization: `Bearer ${part("token", "input").value}` };
    const reply = await fetch("v1/extract", { method: "POST", body, headers });
    if (!reply.ok) throw new Error((await reply.json()).error);
    const blob = await reply.blob();
    show("result", blob, [mixture, await decode(blob)]);
    Object.assign(part("result", "a"), { href: part("result", "audio").src, hidden: false });
    say("Done. The result is in blue, over the mixture in grey.");
  } catch (error) {
    say(error.message);
  }
  button.disabled = false;
};

document.querySelector("#token").hidden = !(await (await fetch("health")).json()).needs_token;
