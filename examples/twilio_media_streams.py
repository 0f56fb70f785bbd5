"""Keeps a caller's voice in a Twilio call, and plays it back to them.

    STREAMTSE_TOKEN=SECRET python examples/twilio_media_streams.py [PORT]

It listens on loopback, so put a proxy that does TLS in front of it. Answer the call with:

    <Response><Connect>
      <Stream url="wss://YOUR-HOST/"><Parameter name="token" value="SECRET"/></Stream>
    </Connect></Response>

The caller's first three seconds of speech become the voice. On the keypad, * switches the bypass
and # learns the voice again. An agent would give `clean` to its speech recogniser instead.
"""

import asyncio
import base64
import hmac
import json
import os
import sys
from contextlib import suppress

from websockets import CloseCode, ConnectionClosed
from websockets.asyncio.server import ServerConnection, serve

from streamtse import Extractor

START_SECONDS = 10

token, extractor = os.environ["STREAMTSE_TOKEN"], Extractor(chunk_ms=80)


async def read_start(twilio: ServerConnection) -> dict:
    """Skip the `connected` message, and return what `start` says about the call."""
    async with asyncio.timeout(START_SECONDS):
        while (message := json.loads(await twilio.recv()))["event"] != "start":
            pass
    return message["start"]


async def relay(twilio: ServerConnection, sid: str) -> None:
    """Answer each 20 ms of the caller's audio with whatever is ready, until they hang up."""
    async with await extractor.open_async(
        pcm="mulaw", on_enroll=lambda _: print(f"{sid} enrolled", flush=True)
    ) as live:
        async for text in twilio:
            match json.loads(text):
                case {"event": "media", "media": {"track": "inbound", "payload": payload}}:
                    if clean := await live.push(base64.b64decode(payload)):
                        media = {"payload": base64.b64encode(clean).decode()}
                        reply = {"event": "media", "streamSid": sid, "media": media}
                        await twilio.send(json.dumps(reply))
                case {"event": "dtmf", "dtmf": {"digit": "*"}}:
                    live.stream.bypass = not live.stream.bypass
                case {"event": "dtmf", "dtmf": {"digit": "#"}}:
                    live.stream.voice = None
                case {"event": "stop"}:
                    return


async def answer(twilio: ServerConnection) -> None:
    """Serve one call, if it has the token."""
    with suppress(ConnectionClosed, TimeoutError):
        start = await read_start(twilio)
        given = start.get("customParameters", {}).get("token", "")
        if given and hmac.compare_digest(given.encode(), token.encode()):
            await relay(twilio, start["streamSid"])
        else:
            await twilio.close(CloseCode.POLICY_VIOLATION, "The token is missing or wrong.")


async def main(port: int) -> None:
    """Take calls until interrupted."""
    async with serve(answer, "127.0.0.1", port, compression=None) as server:
        print(f"Listening on ws://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await server.serve_forever()


with suppress(KeyboardInterrupt):
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8766))
