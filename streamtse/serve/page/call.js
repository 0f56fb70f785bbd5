// One live stream over the WebSocket: it sends what it captures, and plays what comes back.

import { MODEL_RATE, openCapture, openContext, openMicrophone, releaseOn, toPcm } from "./audio.js";
import { PATIENCE_MS, SILENT, UNREACHABLE, pause, refusal } from "./service.js";
import { BARS, peak } from "./waveform.js";

// Playback waits this much longer than the stream holds audio, for the network and the model.
const SLACK_SECONDS = 0.06;
// After a stall, the delay shrinks again by leaving out blocks that are this quiet.
const QUIET_PEAK = 0.01;
const STALL_HALF_LIFE_SECONDS = 3;
const BAR_SECONDS = 0.04;

/** The peak level of each recent BAR_SECONDS of a signal, and the count of its samples. */
class Levels {
  count = 0;
  #peaks = new Map();

  constructor(rate) {
    this.barSamples = Math.round(rate * BAR_SECONDS);
  }

  get latestBar() {
    return Math.floor(this.count / this.barSamples);
  }

  add(samples) {
    while (samples.length) {
      const bar = this.latestBar;
      const part = samples.subarray(0, (bar + 1) * this.barSamples - this.count);
      this.#peaks.set(bar, Math.max(this.#peaks.get(bar) ?? 0, peak(part)));
      this.#peaks.delete(bar - BARS);
      this.count += part.length;
      samples = samples.subarray(part.length);
    }
  }

  upTo(lastBar) {
    return Array.from({ length: BARS }, (_, i) => this.#peaks.get(lastBar + 1 - BARS + i) ?? 0);
  }
}

/** Lasts until `signal` aborts. `report` is given each fact about it as that changes. */
export class Call {
  #signal;
  #report;
  #context;
  #socket;
  #sent;
  #received;
  #ended = Promise.withResolvers();
  #ready = Promise.withResolvers();
  #heardAt = Date.now(); // when the service last said anything
  #origin = 0; // the context's frame at which the first sample was captured
  #delay = 0; // in frames, from capture to playback
  #worstAge = 0; // in seconds, of the output on its arrival. It decays
  #heldSeconds = 0; // the most that the stream itself holds back
  #isMicrophone = false;

  constructor(signal, report) {
    this.#signal = signal;
    this.#report = report;
    this.#context = openContext(signal);
    this.#sent = new Levels(this.#context.sampleRate);
    this.#received = new Levels(this.#context.sampleRate);
  }

  /** Stream `samples`, or else the microphone. Resolve when all is played, or throw the cause. */
  async run(token, samples) {
    const lost = () => this.#ended.reject(new Error("The microphone was disconnected."));
    this.#isMicrophone = !samples;
    const source = samples
      ? this.#player(samples, MODEL_RATE)
      : await openMicrophone(this.#context, this.#signal, lost);
    const capture = await openCapture(this.#context, this.#signal, (...block) =>
      this.#capture(...block),
    ).catch(() =>
      Promise.reject(new Error(isSecureContext ? UNREACHABLE : "This needs HTTPS or localhost.")),
    );
    this.#connect(token);
    await Promise.race([this.#ready.promise, this.#ended.promise]);
    source.connect(capture);
    if (samples) {
      source.onended = () => {
        capture.port.onmessage = null;
        this.#send({ type: "flush" });
      };
      source.start();
    }
    await this.#ended.promise;
    await pause((1000 * this.#delay) / this.#context.sampleRate);
  }

  /** Keep the voice in this file. With none, the service learns the next one that it hears. */
  setVoice(file) {
    this.#ready.promise.then(() => {
      this.#send({ type: "voice", reference: file ? "file" : "none" });
      if (file) this.#socket.send(file);
    });
  }

  setBypass(bypass) {
    this.#ready.promise.then(() => this.#send({ type: "set", bypass }));
  }

  #send(message) {
    this.#socket.send(JSON.stringify(message));
  }

  #connect(token) {
    const url = new URL("v1/stream", location);
    url.protocol = url.protocol.replace("http", "ws");
    this.#socket = new WebSocket(url);
    this.#socket.binaryType = "arraybuffer";
    this.#heardAt = Date.now();
    const watchdog = setInterval(() => {
      if (Date.now() - this.#heardAt > PATIENCE_MS) this.#ended.reject(new Error(SILENT));
    }, 1000);
    releaseOn(this.#signal, () => {
      clearInterval(watchdog);
      this.#socket.close();
    });
    this.#socket.onopen = () => {
      this.#send({ token, sample_rate: this.#context.sampleRate, reference: "none" });
    };
    this.#socket.onmessage = ({ data }) => {
      this.#heardAt = Date.now();
      if (typeof data === "string") this.#read(JSON.parse(data));
      else this.#play(Float32Array.from(new Int16Array(data), (x) => x / 32768));
    };
    this.#socket.onclose = ({ code }) => {
      if (code === 1000) this.#ended.resolve();
      else if (code === 1012) this.#ended.reject(new Error("The service is shutting down."));
      else this.#ended.reject(new Error(UNREACHABLE));
    };
  }

  #read(message) {
    switch (message.type) {
      case "ready":
        this.#heldSeconds = message.delay_seconds;
        this.#setDelay(message.delay_seconds + SLACK_SECONDS);
        this.#report({ phase: "running", heldSeconds: message.delay_seconds });
        return this.#ready.resolve();
      case "activity":
        return this.#report({ activity: message.value, lateChunks: message.late_chunks });
      case "enrolled":
        return this.#report({ enrolled: true });
      case "refused": // to go on would keep another voice than the one that the page names
      case "error":
        return this.#ended.reject(refusal(message.message));
    }
  }

  #setDelay(seconds) {
    this.#delay = Math.ceil(seconds * this.#context.sampleRate);
    this.#report({ delaySeconds: seconds });
  }

  #capture(samples, frame) {
    this.#origin = frame - this.#sent.count;
    const bar = this.#sent.latestBar;
    this.#sent.add(samples);
    this.#socket.send(toPcm(samples));
    if (this.#sent.latestBar > bar) {
      this.#report({ input: this.#sent.upTo(bar), output: this.#received.upTo(bar) });
    }
  }

  #play(samples) {
    const { sampleRate, currentTime, destination } = this.#context;
    const captured = this.#origin + this.#received.count;
    // Audio that comes too late moves all the rest back, so that none of it is lost.
    const age = currentTime - captured / sampleRate;
    if (age > this.#delay / sampleRate) this.#setDelay(age + SLACK_SECONDS);
    this.#received.add(samples);
    const decay = 0.5 ** (samples.length / sampleRate / STALL_HALF_LIFE_SECONDS);
    this.#worstAge = Math.max(age, this.#worstAge * decay, this.#heldSeconds);
    const spare = this.#delay - Math.ceil((this.#worstAge + SLACK_SECONDS) * sampleRate);
    const start = (captured + this.#delay) / sampleRate;
    if (this.#isMicrophone && spare > 0 && peak(samples) < QUIET_PEAK) {
      const cut = Math.min(spare, samples.length - 1);
      this.#report({ delaySeconds: (this.#delay -= cut) / sampleRate });
      samples = samples.subarray(cut);
    }
    const player = this.#player(samples, sampleRate);
    player.connect(destination);
    player.start(start);
  }

  #player(samples, sampleRate) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate });
    buffer.copyToChannel(samples, 0);
    return new AudioBufferSourceNode(this.#context, { buffer });
  }
}
