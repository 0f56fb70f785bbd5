"""Plays one voice from the microphone, live. Wear headphones.

pip install sounddevice
python examples/microphone.py [BUNDLE] VOICE_FILE
"""

import sys

import numpy as np
import sounddevice

from streamtse import Extractor, Voice

RATE, PACKET = 48_000, 960
SLACK_SECONDS = 0.2  # for the time to compute a chunk

*bundle, voice_file = sys.argv[1:]
extractor = Extractor(bundle[0]) if bundle else Extractor(chunk_ms=80)
voice = Voice.load(voice_file)
with (
    extractor.open(voice, RATE) as stream,
    sounddevice.Stream(RATE, channels=1, dtype="float32", latency=SLACK_SECONDS) as device,
):
    # Output arrives a chunk at a time. This much leading silence keeps the queue from emptying.
    queue = np.zeros(round(stream.delay_seconds * RATE), np.float32)
    print("Listening. Ctrl-C stops.")
    try:
        while True:
            packet, _ = device.read(PACKET)
            queue = np.concatenate([queue, stream.push(packet)])
            device.write(queue[:PACKET])
            queue = queue[PACKET:]
    except KeyboardInterrupt:
        device.write(np.concatenate([queue, stream.flush()]))
