"""The WebSocket and HTTP service, and adapters for Ray Serve and Pipecat."""
