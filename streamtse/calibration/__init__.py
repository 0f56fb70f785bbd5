"""Choosing number formats, and the audio that they are judged on."""
