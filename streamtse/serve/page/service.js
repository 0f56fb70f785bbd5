// The service's HTTP endpoints. Each failure becomes an Error whose message is fit to show.

export const UNREACHABLE =
  "The service cannot be reached. Check that it is running, and try again.";
export const SILENT = "The service has stopped answering. Check on it, and try again.";
export const PATIENCE_MS = 15000;
const CHECK_EVERY_MS = 2000;

export class TokenError extends Error {
  message = "The token is missing or wrong. Enter the one that the service was started with.";
}

/** Turn a message for an API's caller into an error in this page's words. */
export function refusal(message) {
  if (message.startsWith("The token is")) return new TokenError();
  return new Error(message.replace(/^the reference: /, "").replaceAll("reference", "voice"));
}

async function failure(status, body) {
  const message = await new Response(body).json().then(
    (json) => json?.error,
    () => null,
  );
  if (typeof message === "string") return refusal(message);
  if (status === 413)
    return new Error("A proxy refused the upload as too large. Try a shorter mixture.");
  return new Error(`The service, or a proxy in front of it, failed (HTTP ${status}). Try again.`);
}

function authorisation(token) {
  if (/[^ -~]/.test(token)) throw new TokenError(); // a header could not carry it
  return token ? { Authorization: `Bearer ${token}` } : {};
}

/** Return the body at `path`, as a blob. */
export async function get(path, token = "") {
  const request = { headers: authorisation(token), signal: AbortSignal.timeout(PATIENCE_MS) };
  let reply, body;
  try {
    reply = await fetch(path, request);
    body = await reply.blob();
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? SILENT : UNREACHABLE);
  }
  if (!reply.ok) throw await failure(reply.status, body);
  return body;
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Return the service's limits, asking until it answers. `onFault` is told why it has not. */
export async function readInfo(onFault) {
  for (;;) {
    try {
      return JSON.parse(await (await get("v1/info")).text());
    } catch (error) {
      onFault(error instanceof SyntaxError ? UNREACHABLE : error.message);
      await pause(CHECK_EVERY_MS);
    }
  }
}

/** Upload two files, and return the WAV file that comes back. `onUpload` gets 0 to 1. */
export function extract({ mixture, voice, token, seconds, signal, onUpload }) {
  // Unlike fetch, this reports an upload's progress.
  const request = new XMLHttpRequest();
  const body = new FormData();
  body.append("mixture", mixture, "mixture");
  body.append("reference", voice, "voice");
  return new Promise((resolve, reject) => {
    const stop = (error) => (reject(error), request.abort());
    signal.throwIfAborted();
    signal.addEventListener("abort", () => stop(signal.reason));
    request.open("POST", "v1/extract");
    for (const header of Object.entries(authorisation(token))) request.setRequestHeader(...header);
    request.responseType = "blob";
    request.upload.onprogress = ({ loaded, total }) => onUpload(loaded / total);
    request.upload.onload = () => onUpload(1);
    request.onerror = () => reject(new Error(UNREACHABLE));
    request.onload = async () => {
      const { status, response } = request;
      if (status === 200 && response.type === "audio/wav") resolve(response);
      else reject(await failure(status, response));
    };
    request.send(body);
    hangs(request, seconds).then((hung) => hung && stop(new Error(SILENT)));
  });
}

/** Return true once the service seems to have hung, or false once the request has ended. */
async function hangs(request, audioSeconds) {
  // The slowest model takes about as long as its audio lasts, and may be shared with others.
  const allowedMs = 4 * PATIENCE_MS + 10000 * audioSeconds;
  let lastProgress = Date.now();
  let ended = false;
  request.onloadend = () => (ended = true);
  for (const side of [request, request.upload]) {
    side.addEventListener("progress", () => (lastProgress = Date.now()));
  }
  for (await pause(CHECK_EVERY_MS); !ended; await pause(CHECK_EVERY_MS)) {
    const silent = await get("health").then(
      () => false,
      (error) => error.message === SILENT,
    );
    if (Date.now() - lastProgress > (silent ? PATIENCE_MS : allowedMs)) return !ended;
  }
  return false;
}
